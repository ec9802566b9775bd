//! The operator suite that every lowtide back end must pass.
