use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize};

/// A payload's bytes, in a form that can be shown.
#[derive(Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Payload {
    /// Its size.
    pub bytes: usize,
    /// Whether `text` is base64, because the bytes are not UTF-8.
    pub is_base64: bool,
    /// The bytes.
    pub text: String,
}

impl Payload {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        let (is_base64, text) = match str::from_utf8(bytes) {
            Ok(text) => (false, text.to_owned()),
            Err(_) => (true, BASE64_STANDARD.encode(bytes)),
        };
        Self { bytes: bytes.len(), is_base64, text }
    }

    pub(crate) fn from_base64<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<Self>, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(from)?);
        Ok(Some(Self::of(&bytes.map_err(serde::de::Error::custom)?)))
    }
}

// Leaves out the text, because `Debug` ends up in logs.
impl std::fmt::Debug for Payload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Payload({} bytes)", self.bytes)
    }
}
