//! The CPU back end of lowtide.
