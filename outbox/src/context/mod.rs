//! What an entry takes from its surroundings, and gives back around its handler.

#[cfg(feature = "http")]
mod http;
mod ids;
mod observability;
mod principal;
mod span;

#[cfg(feature = "http")]
pub use http::{PrincipalLayer, WithPrincipal};
pub use observability::Observability;
pub use principal::Principal;
pub use span::{Operation, fail_span, messaging_span};

pub(crate) fn scope_both<F: Future>(
    principal: Principal,
    observability: Observability,
    future: F,
) -> impl Future<Output = F::Output> {
    principal.scope(observability.scope(future))
}
