use std::sync::Arc;

use serde::{Deserializer, Serializer};

use crate::{EntryError, json};

/// The name on the wire, and the rule, of each of four ids.
pub(super) type Layout = [(&'static str, Rule); 4];
type Rule = fn(&'static str, &str) -> Result<(), EntryError>;

/// Four optional, validated ids that cost nothing when all are absent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Ids(Option<Arc<[Option<String>; 4]>>);

impl Ids {
    pub(super) fn get(&self, index: usize) -> Option<&str> {
        self.0.as_ref()?[index].as_deref()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn set(
        &mut self,
        layout: &Layout,
        index: usize,
        id: String,
    ) -> Result<(), EntryError> {
        let (name, rule) = layout[index];
        rule(name, &id)?;
        Arc::make_mut(self.0.get_or_insert_default())[index] = Some(id);
        Ok(())
    }

    pub(super) fn serialize<S: Serializer>(
        &self,
        layout: &Layout,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        let names = layout.iter().map(|(name, _)| name).enumerate();
        to.collect_map(names.filter_map(|(index, name)| Some((name, self.get(index)?))))
    }

    /// Reads the ids and leaves out the invalid ones. The first of those comes back as an error.
    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        layout: &Layout,
        from: D,
    ) -> Result<(Self, Option<EntryError>), D::Error> {
        let values: [Option<String>; 4] = json::members(from, &layout.map(|(name, _)| name))?;
        let (mut ids, mut invalid) = (Self::default(), None);
        for (index, id) in values.into_iter().enumerate() {
            if let Some(id) = id.filter(|id| !id.is_empty()) {
                invalid = invalid.or(ids.set(layout, index, id).err());
            }
        }
        Ok((ids, invalid))
    }
}
