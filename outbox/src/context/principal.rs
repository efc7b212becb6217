use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::ids::{Ids, Layout};
use crate::{EntryError, entry::check_text};

const ACTOR: usize = 0;
const SUBJECT: usize = 1;
const TENANT: usize = 2;
const SESSION: usize = 3;
const LAYOUT: Layout = [
    ("actorId", check_text),
    ("subjectId", check_text),
    ("tenantId", check_text),
    ("sessionId", check_text),
];

tokio::task_local! {
    static CURRENT: Principal;
}

/// Who causes an event. Entries built inside [`scope`](Self::scope) carry it to their handlers.
///
/// Each id is any printable text. The default principal is anonymous.
///
/// ```
/// # use sendoff_outbox::{Entry, Principal};
/// # tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
/// let principal = Principal::new("auth0|42")?.tenant("acme")?;
/// let entry = principal.scope(async { Entry::raw("order.placed", "{}").build() }).await?;
/// assert_eq!(entry.principal().tenant_id(), Some("acme"));
/// # Ok::<(), sendoff_outbox::EntryError>(()) }).unwrap();
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Principal(Ids);

impl Principal {
    /// A subject who acts for themselves.
    pub fn new(subject: impl Into<String>) -> Result<Self, EntryError> {
        let subject = subject.into();
        Self::default().with(SUBJECT, subject.clone())?.actor(subject)
    }

    /// Names who really acts, when someone impersonates the subject.
    pub fn actor(self, actor: impl Into<String>) -> Result<Self, EntryError> {
        self.with(ACTOR, actor.into())
    }

    /// Sets the tenant.
    pub fn tenant(self, tenant: impl Into<String>) -> Result<Self, EntryError> {
        self.with(TENANT, tenant.into())
    }

    /// Sets the session's id. It is stored and sent, so never pass a session's secret.
    pub fn session(self, session: impl Into<String>) -> Result<Self, EntryError> {
        self.with(SESSION, session.into())
    }

    fn with(mut self, index: usize, id: String) -> Result<Self, EntryError> {
        self.0.set(&LAYOUT, index, id).map(|()| self)
    }

    /// The principal of the enclosing scope, or the anonymous one.
    pub fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_default()
    }

    /// Runs `future` as this principal. The scope does not cross `tokio::spawn`: take
    /// [`current`](Self::current) before spawning, and enter it again.
    pub fn scope<F: Future>(self, future: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, future)
    }

    /// Who acts.
    pub fn actor_id(&self) -> Option<&str> {
        self.0.get(ACTOR)
    }

    /// On whose behalf.
    pub fn subject_id(&self) -> Option<&str> {
        self.0.get(SUBJECT)
    }

    /// In which tenant.
    pub fn tenant_id(&self) -> Option<&str> {
        self.0.get(TENANT)
    }

    /// In which session.
    pub fn session_id(&self) -> Option<&str> {
        self.0.get(SESSION)
    }

    /// Whether no id is set.
    pub fn is_anonymous(&self) -> bool {
        self.0.is_empty()
    }
}

impl Serialize for Principal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(&LAYOUT, serializer)
    }
}

impl<'de> Deserialize<'de> for Principal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Ids::deserialize(&LAYOUT, deserializer)? {
            (ids, None) => Ok(Self(ids)),
            (_, Some(_)) => Err(serde::de::Error::invalid_value(
                serde::de::Unexpected::Other("id"),
                &"ids of printable text, each at most 256 bytes",
            )),
        }
    }
}
