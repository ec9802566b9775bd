//! Keeps a camera's password out of messages, even when its address was typed in the wrong place.

use std::ffi::{OsStr, OsString};

use lowtide::{Error, redact};

/// Returns a word of the command line without its password.
pub fn hide(word: &OsStr) -> OsString {
    redact(&word.to_string_lossy()).into()
}

/// Removes passwords from an error's message. It may quote a word whole or without its `NAME=`, and may have escaped
/// it.
pub fn scrub(error: &Error, words: &[OsString]) -> Error {
    let mut message = error.message().to_owned();
    for word in words.iter().map(|word| word.to_string_lossy()).filter(|word| redact(word) != *word) {
        for part in [&*word, word.split_once('=').unwrap_or_default().1] {
            let shown = redact(part);
            message = message.replace(part, &shown).replace(&part.escape_debug().to_string(), &shown);
        }
    }
    error.clone().reworded(message)
}
