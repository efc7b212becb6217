use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::{Request, request::Parts};
use tower::{Layer, Service};
use uuid::Uuid;

use super::{Observability, Principal, scope_both};

type Identify = dyn Fn(&Parts) -> Option<Principal> + Send + Sync;

/// Runs each HTTP request in the scope of its principal and request id, so that the entries it emits
/// carry both. Put it inside your authentication.
///
/// The ids come from `x-request-id` and `x-correlation-id`, and the trace from `traceparent` unless
/// a span has one. A request id that is missing or not a safe id is replaced with a new one.
#[derive(Clone)]
pub struct PrincipalLayer(Arc<Identify>);

impl PrincipalLayer {
    /// `identify` finds the principal, usually in the extensions. `None` is anonymous.
    pub fn new(identify: impl Fn(&Parts) -> Option<Principal> + Send + Sync + 'static) -> Self {
        Self(Arc::new(identify))
    }
}

impl<S> Layer<S> for PrincipalLayer {
    type Service = WithPrincipal<S>;

    fn layer(&self, inner: S) -> WithPrincipal<S> {
        WithPrincipal { inner, layer: self.clone() }
    }
}

/// The service of [`PrincipalLayer`].
#[derive(Clone, Debug)]
pub struct WithPrincipal<S> {
    inner: S,
    layer: PrincipalLayer,
}

impl<S, Body> Service<Request<Body>> for WithPrincipal<S>
where
    S: Service<Request<Body>, Future: Send> + Clone + Send + 'static,
    Body: Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (parts, body) = request.into_parts();
        let (principal, ids) = (self.layer.0(&parts).unwrap_or_default(), ids_of(&parts));
        let mut inner = crate::sync::take_ready(&mut self.inner);
        let call = async move { inner.call(Request::from_parts(parts, body)).await };
        Box::pin(scope_both(principal, ids, call))
    }
}

fn ids_of(request: &Parts) -> Observability {
    let header = |name| request.headers.get(name)?.to_str().ok();
    let with_request = |id: &str| Observability::new().request(id).ok();
    let ids = header("x-request-id").and_then(with_request);
    let ids = ids.or_else(|| with_request(&Uuid::now_v7().to_string())).unwrap_or_default();
    let correlated = header("x-correlation-id").and_then(|id| ids.clone().correlation(id).ok());
    correlated.unwrap_or(ids).continuing(header("traceparent"))
}

impl fmt::Debug for PrincipalLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PrincipalLayer").finish_non_exhaustive()
    }
}
