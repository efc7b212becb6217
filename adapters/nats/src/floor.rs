//! Keeps NATS 2.9 from emptying the main stream when it restarts.
//!
//! It then purges up to the lowest ack floor of the stream's consumers, but may pass over one that has
//! never acknowledged anything. So each new consumer first acknowledges an empty message.

use async_nats::{Request, jetstream::AckKind};
use bytes::Bytes;
use sendoff_outbox::Error;

use crate::{Nats, topology::Durable};

/// The subject that the main stream has besides the groups' own.
pub(crate) fn spare_subject(stream: &str) -> String {
    format!("{stream}_spare")
}

impl Nats {
    /// The consumer must be new, and filter for the spare subject alone.
    pub(crate) async fn raise_ack_floor(&self, durable: &Durable) -> Result<(), Error> {
        let (link, Durable { stream, name }) = (&self.0.link, durable);
        let store = link.run(|context| async {
            context.publish(spare_subject(stream), Bytes::new()).await?.await
        });
        store.await?;
        let pull = link.run(|context| async {
            let (client, next) =
                (context.client(), format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}"));
            // The shared inbox goes by subject, and a delivery keeps its own.
            client.send_request(next, Request::new().inbox(client.new_inbox())).await
        });
        let reply = pull.await?.reply.ok_or_else(|| link.unreachable("a pull brought nothing"))?;
        let ack = link
            .run(|context| async { context.client().request(reply, AckKind::Ack.into()).await });
        ack.await.map(drop)
    }
}
