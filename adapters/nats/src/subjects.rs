//! Sets of subjects. NATS has the same wildcards as sendoff's topics.

use sendoff_outbox::internal::covers;
pub(crate) use sendoff_outbox::internal::overlap;

/// Whether NATS takes it, and it commands nothing.
pub(crate) fn is_valid(subject: &str) -> bool {
    subject.len() <= 1000
        && !subject.starts_with('$')
        && !subject.contains(|it: char| it.is_whitespace() || it.is_control())
        && !subject.split('.').any(str::is_empty)
}

/// The same set, without those that another covers.
pub(crate) fn pruned(mut subjects: Vec<String>) -> Vec<String> {
    subjects.sort_unstable();
    subjects.dedup();
    let is_needed = |it: &&String| !subjects.iter().any(|other| other != *it && covers(other, it));
    subjects.iter().filter(is_needed).cloned().collect()
}

pub(crate) fn contains(subjects: &[String], subject: &str) -> bool {
    subjects.iter().any(|pattern| covers(pattern, subject))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(subjects: &str) -> Vec<String> {
        subjects.split(' ').map(String::from).collect()
    }

    #[test]
    fn covered_subjects_go_and_crossing_ones_overlap() {
        assert_eq!(pruned(set("a.b a.> c a.> a.*")), set("a.> c"));
        assert!(overlap("a.*.c", "a.b.*") && overlap("*.b", "a.>") && !overlap("a", "a.>"));
    }
}
