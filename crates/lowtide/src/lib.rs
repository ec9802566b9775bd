//! An inference runtime that tells you the memory first, never exceeds it, and gives it all back.
