//! For claimers on a server: whatever calls queue up during one round trip share the next.

use std::{sync::Arc, time::Duration};

use sendoff_outbox::{Error, internal::gather};
use tokio::sync::{mpsc, oneshot};

use crate::{Claim, Ticket};

const MOST_PER_TRIP: usize = 500;
const QUEUE: usize = 4096;

/// What to do with a key. Each is a method of [`Claimer`](crate::Claimer).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Action {
    /// `claim`, `renew`, `commit`, `release`, `note` or `set_note`.
    pub name: &'static str,
    /// The method's duration, at least 1; 0 if it has none.
    pub millis: u64,
    /// The abandoned leases that a claim tolerates.
    pub tolerated: u32,
}

/// One call.
#[derive(Debug)]
pub struct Step {
    /// What to do.
    pub action: Action,
    /// To which key.
    pub key: String,
    /// The ticket's owner, or the note, which is empty to remove it.
    pub text: String,
}

/// What the server says to a step.
#[derive(Debug)]
pub enum Answer {
    /// 0 for refused or busy, 1 for success, 2 for done, and 3 + n for n abandoned leases.
    Code(u32),
    /// A note.
    Text(String),
}

/// Makes one round trip.
pub trait StepRunner: Send + 'static {
    /// Answers each of the steps, which are sorted by action and key.
    fn run(&mut self, steps: &[Step]) -> impl Future<Output = Result<Vec<Answer>, Error>> + Send;
}

type Reply = oneshot::Sender<Result<Answer, Arc<Error>>>;

/// The queue to a task that ends with the last clone.
#[derive(Clone, Debug)]
pub struct Steps(mpsc::Sender<(Step, Reply)>);

impl Steps {
    /// Starts the task.
    pub fn start(runner: impl StepRunner) -> Self {
        let (sender, queue) = mpsc::channel(QUEUE);
        tokio::spawn(keep_running(runner, queue));
        Self(sender)
    }

    /// See [`Claimer::claim`](crate::Claimer::claim).
    pub async fn claim(
        &self,
        ticket: &Ticket,
        lease: Duration,
        tolerated: u32,
    ) -> Result<Claim, Error> {
        let action = Action { tolerated, ..Action::new("claim", Some(lease)) };
        Ok(match self.step(action, &ticket.key, &ticket.owner).await? {
            Answer::Code(1) => Claim::Acquired,
            Answer::Code(2) => Claim::Done,
            Answer::Code(code @ 3..) => Claim::Abandoned(code - 3),
            _ => Claim::Busy,
        })
    }

    /// A `renew`, `commit` or `release`.
    pub async fn as_holder(
        &self,
        name: &'static str,
        ticket: &Ticket,
        duration: Option<Duration>,
    ) -> Result<bool, Error> {
        let answer = self.step(Action::new(name, duration), &ticket.key, &ticket.owner).await?;
        Ok(matches!(answer, Answer::Code(1)))
    }

    /// See [`Claimer::note`](crate::Claimer::note).
    pub async fn note(&self, key: &str) -> Result<Option<String>, Error> {
        Ok(match self.step(Action::new("note", None), key, "").await? {
            Answer::Text(note) => Some(note),
            Answer::Code(_) => None,
        })
    }

    /// See [`Claimer::set_note`](crate::Claimer::set_note).
    pub async fn set_note(
        &self,
        key: &str,
        note: Option<&str>,
        keep: Option<Duration>,
    ) -> Result<(), Error> {
        self.step(Action::new("set_note", keep), key, note.unwrap_or_default()).await.map(drop)
    }

    async fn step(&self, action: Action, key: &str, text: &str) -> Result<Answer, Error> {
        let (reply, answer) = oneshot::channel();
        let step = Step { action, key: key.to_owned(), text: text.to_owned() };
        let ended = || Error::backend("the claimer", "the runtime it was made on has shut down");
        self.0.send((step, reply)).await.map_err(|_| ended())?;
        let answer = answer.await.map_err(|_| ended())?;
        answer.map_err(|error| Error::Backend { message: error.to_string(), source: error.into() })
    }
}

impl Action {
    fn new(name: &'static str, duration: Option<Duration>) -> Self {
        let millis = |it: Duration| it.as_millis().try_into().unwrap_or(u64::MAX).max(1);
        Self { name, millis: duration.map_or(0, millis), tolerated: 0 }
    }
}

async fn keep_running(mut runner: impl StepRunner, mut queue: mpsc::Receiver<(Step, Reply)>) {
    let mut calls = Vec::new();
    while gather(&mut queue, &mut calls, MOST_PER_TRIP).await {
        // A claim that nobody waits for would only be left to lapse.
        calls.retain(|(_, reply)| !reply.is_closed());
        calls.sort_by(|(a, _), (b, _)| (a.action, &a.key).cmp(&(b.action, &b.key)));
        let (steps, replies): (Vec<_>, Vec<_>) = calls.drain(..).unzip();
        match runner.run(&steps).await {
            Ok(answers) => {
                replies.into_iter().zip(answers).for_each(|(to, it)| drop(to.send(Ok(it))))
            }
            Err(error) => {
                // Those that queued meanwhile fail too, so no call waits out many deadlines.
                let queued = std::iter::from_fn(|| Some(queue.try_recv().ok()?.1)).take(QUEUE);
                let error = Arc::new(error);
                replies.into_iter().chain(queued).for_each(|to| drop(to.send(Err(error.clone()))));
            }
        }
    }
}
