use sendoff_outbox::{BoxError, Entry};
use tower::{Layer, Service, ServiceExt, util::BoxCloneSyncService};

use crate::layers::Shared;

/// The service that middleware wraps: the handlers, and any middleware added later.
pub type HandlerService = BoxCloneSyncService<Entry, (), BoxError>;

/// Any tower layer that fits around a [`HandlerService`].
pub trait Middleware: Send + 'static {
    #[doc(hidden)]
    fn wrap(&self, inner: HandlerService) -> HandlerService;
}

impl<L> Middleware for L
where
    L: Layer<HandlerService> + Send + 'static,
    L::Service: Service<Entry, Response = (), Error: Into<BoxError>, Future: Send + 'static>
        + Send
        + 'static,
{
    fn wrap(&self, inner: HandlerService) -> HandlerService {
        HandlerService::new(Shared::new(self.layer(inner)).map_err(Into::into))
    }
}

/// Middleware, outermost first.
#[derive(Default)]
pub(crate) struct Stack(Vec<Box<dyn Middleware>>);

impl Stack {
    pub(crate) fn push(&mut self, layer: impl Middleware) {
        self.0.push(Box::new(layer));
    }

    pub(crate) fn wrap(self, handlers: HandlerService) -> HandlerService {
        self.0.iter().rfold(handlers, |inner, layer| layer.wrap(inner))
    }
}
