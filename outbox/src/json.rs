//! The two things that the envelope needs of JSON and `serde` does not derive.

use std::{fmt, marker::PhantomData};

use serde::de::{Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};

/// Reads the named members of an object, as Go's JSON library does: names match in any letter
/// case, `null` is absent, and other members are ignored.
pub(crate) fn members<'de, D: Deserializer<'de>, T: Deserialize<'de>, const N: usize>(
    deserializer: D,
    names: &[&str; N],
) -> Result<[Option<T>; N], D::Error> {
    deserializer.deserialize_map(Members(names, PhantomData))
}

struct Members<'n, T, const N: usize>(&'n [&'n str; N], PhantomData<T>);

impl<'de, T: Deserialize<'de>, const N: usize> Visitor<'de> for Members<'_, T, N> {
    type Value = [Option<T>; N];

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut values = [const { None }; N];
        while let Some(index) = map.next_key_seed(IndexOf(self.0))? {
            match index {
                Some(index) => values[index] = map.next_value()?,
                None => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(values)
    }
}

struct IndexOf<'n>(&'n [&'n str]);

impl<'de> DeserializeSeed<'de> for IndexOf<'_> {
    type Value = Option<usize>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for IndexOf<'_> {
    type Value = Option<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a name")
    }

    fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
        Ok(self.0.iter().position(|known| known.eq_ignore_ascii_case(name)))
    }
}

/// Says what is wrong with a document without quoting it, as `serde`'s own text would.
pub(crate) fn redact(error: &serde_json::Error) -> String {
    let text = error.to_string();
    if !error.is_data() || text.starts_with("missing field `") {
        return text;
    }
    let from_serde = ["invalid ", "unknown "].iter().any(|start| text.starts_with(start));
    match text.rsplit_once(", expected ") {
        Some((_, expected)) if from_serde => format!("expected {expected}"),
        _ => format!("unacceptable value at line {} column {}", error.line(), error.column()),
    }
}
