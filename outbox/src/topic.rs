//! Patterns of topics: words between dots, where `*` is any one word, and a last `>` is one or more.

use crate::{
    Error,
    settings::{check_setting_name, ensure},
};

/// Refuses what is neither a topic nor a pattern.
pub fn check_pattern(pattern: &str) -> Result<(), Error> {
    let (words, rule) = (
        pattern.split('.'),
        "in a topic, `*` stands for one whole word, and a last `>` for one or more",
    );
    let literal: Vec<_> = words.map(|word| if is_wildcard(word) { "_" } else { word }).collect();
    let literal = literal.join(".");
    ensure(!literal.contains(['*', '>', '#']) && !pattern.contains(">."), rule)?;
    check_setting_name("topic", &literal)
}

fn is_wildcard(word: &str) -> bool {
    word == "*" || word == ">"
}

/// Whether it stands for more than one topic.
pub fn is_pattern(pattern: &str) -> bool {
    pattern.contains(['*', '>'])
}

/// Whether `pattern` stands for `topic`, or for all that another pattern does.
pub fn covers(pattern: &str, topic: &str) -> bool {
    let mut words = topic.split('.');
    for wanted in pattern.split('.') {
        match (wanted, words.next()) {
            (">", Some(_)) => return true,
            ("*", Some(word)) if word != ">" => {}
            (_, Some(word)) if word == wanted => {}
            _ => return false,
        }
    }
    words.next().is_none()
}

/// Whether some topic fits both patterns.
pub fn overlap(a: &str, b: &str) -> bool {
    for (a, b) in a.split('.').zip(b.split('.')) {
        if a == ">" || b == ">" {
            return true;
        } else if a != b && a != "*" && b != "*" {
            return false;
        }
    }
    a.split('.').count() == b.split('.').count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_is_one_word_and_an_arrow_the_rest() {
        let topics = ["a", "a.b", "a.b.c", "ab.b", "a.*", "a.>"];
        let covered = |pattern| Vec::from_iter(topics.into_iter().filter(|t| covers(pattern, t)));
        assert_eq!(covered("a"), ["a"]);
        assert_eq!(covered("a.*"), ["a.b", "a.*"]);
        assert_eq!(covered("*.b"), ["a.b", "ab.b"]);
        assert_eq!(covered("a.>"), ["a.b", "a.b.c", "a.*", "a.>"]);
    }

    #[test]
    fn a_wildcard_is_a_whole_word() {
        assert!(["a", "*", ">", "a.*.>"].iter().all(|pattern| check_pattern(pattern).is_ok()));
        assert!(["", "a*", "a.#", ">.a", "a b"].iter().all(|bad| check_pattern(bad).is_err()));
    }
}
