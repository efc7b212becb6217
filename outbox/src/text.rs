use std::error::Error;

const MAX_TEXT_BYTES: usize = 1000;

/// An error and its causes as one printable, bounded line.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let mut text = error.to_string();
    // The text of our own errors already tells what is safe to tell of their causes.
    let causes = std::iter::successors(Some(error), |&link| {
        if link.is::<crate::Error>() { None } else { link.source() }
    });
    for cause in causes.skip(1).take(16) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text.push_str(": ");
            text.push_str(&cause);
        }
    }
    printable(&text)
}

/// Cuts outside text to a length, and a set of characters, that any log, header or column takes.
pub fn printable(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_text_is_cut_on_a_character_boundary() {
        assert_eq!(printable(&"€".repeat(1000)), "€".repeat(333));
    }

    #[test]
    fn control_characters_become_spaces() {
        assert_eq!(printable("a\0b\n\x1b[2J"), "a b  [2J");
    }
}
