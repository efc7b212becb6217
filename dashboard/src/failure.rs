use askama::Template;
use axum::{
    Extension, Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use sendoff_outbox::Error;
use serde_json::json;

use crate::view::{Visit, render};

/// Why a request failed. The guard turns it into a page or into JSON.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
}

#[derive(Template)]
#[template(path = "failure.html")]
struct FailurePage<'a> {
    visit: &'a Visit,
    failure: &'a Failure,
}

impl Failure {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn as_json(&self) -> Response {
        (self.status, Json(json!({ "error": self.message }))).into_response()
    }

    pub(crate) fn as_page(&self, visit: &Visit) -> Response {
        (self.status, render(FailurePage { visit, failure: self })).into_response()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::Config(_) | Error::Entry(_) => StatusCode::BAD_REQUEST,
            Error::RebuildRunning(_) | Error::Projection { .. } => StatusCode::CONFLICT,
            Error::Unreachable { .. } | Error::Schema(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error.to_string())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}
