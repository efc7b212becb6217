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

/// What failures with one cause have in common: the reason and the error, with `#` for each word that
/// has a digit, since that is an id, a size or a time.
pub fn cause_of(reason: &str, error: &str) -> String {
    let mut cause = format!("{reason}: ");
    for piece in error.split_inclusive(|it: char| !it.is_alphanumeric() && it != '-' && it != '_') {
        let word = piece.trim_end_matches(|it: char| !it.is_alphanumeric());
        let has_digit = word.contains(|it: char| it.is_ascii_digit());
        cause.extend(if has_digit { ["#", &piece[word.len()..]] } else { ["", piece] });
    }
    cause[..cause.floor_char_boundary(200)].trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_text_is_cut_on_a_character_boundary() {
        assert_eq!(printable(&"€".repeat(1000)), "€".repeat(333));
    }

    #[test]
    fn a_cause_leaves_out_what_differs_between_entries() {
        assert_eq!(cause_of("r", "order evt-01ab (12 kB) is gone"), "r: order # (# kB) is gone");
    }

    #[test]
    fn control_characters_become_spaces() {
        assert_eq!(printable("a\0b\n\x1b[2J"), "a b  [2J");
    }
}
