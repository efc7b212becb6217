//! Each entry passes through the layers alone, and only the call of the handler is shared. When a
//! shared call fails, each of its entries gets a call of its own, at no attempt.

use std::{future::poll_fn, sync::Arc, task::Poll, time::Duration};

use futures_util::future::BoxFuture;
use sendoff_outbox::{BoxError, Observability, Principal, internal::gather};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::timeout,
};

use super::{Handler, Input, Setup};
use crate::{
    layers::guard,
    turn::{go_alone, goes_alone, leave_place, step_aside},
};

/// Entries gather while a call runs, but wait no longer than this for a slow one.
const PATIENCE: Duration = Duration::from_secs(1);

/// What a batch handler returns: one `Result` for all its messages, or a `Vec` with one for each.
pub trait BatchResult {
    #[doc(hidden)]
    fn into_results(self, messages: usize) -> Results;
}

type Results = Result<Vec<Result<(), BoxError>>, BoxError>;

impl<E: Into<BoxError>> BatchResult for Result<(), E> {
    fn into_results(self, messages: usize) -> Results {
        self.map(|()| (0..messages).map(|_| Ok(())).collect()).map_err(Into::into)
    }
}

impl<E: Into<BoxError>> BatchResult for Vec<Result<(), E>> {
    fn into_results(self, messages: usize) -> Results {
        if self.len() != messages {
            return Err(format!("the handler gave {} results for {messages}", self.len()).into());
        }
        Ok(self.into_iter().map(|result| result.map_err(Into::into)).collect())
    }
}

type Call<I> = dyn Fn(Vec<I>) -> BoxFuture<'static, Results> + Send + Sync;
/// `None` says that there was nothing to share, and dropping the sender that the batch has failed.
type Waiter<I> = (I, oneshot::Sender<Option<Result<(), BoxError>>>);

pub(crate) fn batched<I: Input>(
    setup: &Setup,
    call: impl Fn(Vec<I>) -> BoxFuture<'static, Results> + Send + Sync + 'static,
) -> Handler {
    let call: Arc<Call<I>> = Arc::new(call);
    let (waiters, queue) = mpsc::channel(setup.batch_size);
    // Half, so that the neighbours of an entry that hangs still have time for their own calls.
    tokio::spawn(keep_calling(call.clone(), queue, setup.batch_size, setup.timeout / 2));
    Box::new(move |entry| {
        let (call, waiters) = (call.clone(), waiters.clone());
        Box::pin(async move {
            // One that has failed before would only take others down again.
            if entry.attempt() == 1 && !goes_alone() {
                let (input, (sender, answer)) = (I::read(entry.clone())?, oneshot::channel());
                leave_place();
                let _ = waiters.send((input, sender)).await;
                match answer.await {
                    Ok(Some(result)) => return result,
                    Ok(None) if step_aside(async {}).await.is_some() => {}
                    // Waiting for a place here would use up the handler's timeout.
                    _ => {
                        go_alone();
                        return Err("its batch has failed, so it is tried alone".into());
                    }
                }
            }
            // A shared call has no one entry's context, so this has none either.
            let alone = async { call(vec![I::read(entry)?]).await?.into_iter().collect() };
            Principal::default().scope(Observability::new().scope(alone)).await
        })
    })
}

async fn keep_calling<I: Input>(
    call: Arc<Call<I>>,
    mut queue: mpsc::Receiver<Waiter<I>>,
    most: usize,
    deadline: Duration,
) {
    let (mut waiters, mut calls) = (Vec::new(), JoinSet::new());
    while gather(&mut queue, &mut waiters, most).await {
        waiters.retain(|(_, sender)| !sender.is_closed());
        if !waiters.is_empty() {
            while calls.try_join_next().is_some() {}
            calls.spawn(share(call.clone(), std::mem::take(&mut waiters), deadline));
            let _ = timeout(PATIENCE, calls.join_next()).await;
        }
    }
}

async fn share<I: Input>(call: Arc<Call<I>>, waiters: Vec<Waiter<I>>, deadline: Duration) {
    let (inputs, mut senders): (Vec<_>, Vec<_>) = waiters.into_iter().unzip();
    // Nothing to share: it runs in its own task, with its whole timeout.
    if inputs.len() == 1 {
        return senders.into_iter().for_each(|to| drop(to.send(None)));
    }
    // One that has timed out or lost its claim may be running elsewhere by now.
    let one_has_left = poll_fn(|cx| {
        let has_left = senders.iter_mut().any(|sender| sender.poll_closed(cx).is_ready());
        if has_left { Poll::Ready(()) } else { Poll::Pending }
    });
    let results = tokio::select! {
        biased;
        results = guard(deadline, async { call(inputs).await }) => results,
        () = one_has_left => return,
    };
    match results {
        Ok(results) => {
            senders.into_iter().zip(results).for_each(|(to, it)| drop(to.send(Some(it))))
        }
        Err(error) => tracing::debug!(%error, "a batch failed; its entries go one by one"),
    }
}
