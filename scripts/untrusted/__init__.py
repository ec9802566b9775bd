"""Checks the limits of `docs/untrusted-files.md`, and how loading scales, through the `lowtide` command."""
