use std::{fmt, sync::Arc};

use axum::{
    Router,
    http::{header::CONTENT_TYPE, request::Parts},
    middleware::from_fn_with_state,
    routing::get,
};
use sendoff_operations::Operator;
use sendoff_outbox::{Error, internal::ensure};

use crate::{api, guard, history::History, login::Token, pages};

type Authorize = Box<dyn Fn(&Parts) -> Access + Send + Sync>;

/// Builds the dashboard's router.
///
/// Without a [`token`](Self::token) or an [`authorize`](Self::authorize) hook, it is read-only, and
/// answers only clients that `ConnectInfo<SocketAddr>` shows to be on this machine.
#[must_use]
pub struct Dashboard {
    operator: Operator,
    token: Option<String>,
    authorize: Option<Authorize>,
    hosts: Vec<String>,
    hides_payloads: bool,
}

/// What a request may do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    /// Nothing.
    Denied,
    /// Look.
    ReadOnly,
    /// Look and act. Actions are logged under this name.
    Operator(String),
}

pub(crate) struct App {
    pub(crate) operator: Operator,
    pub(crate) token: Option<Token>,
    pub(crate) authorize: Option<Authorize>,
    pub(crate) hosts: Vec<String>,
    pub(crate) hides_payloads: bool,
    pub(crate) history: Arc<History>,
}

impl Dashboard {
    /// A dashboard of what `operator` sees.
    pub fn new(operator: Operator) -> Self {
        Self { operator, token: None, authorize: None, hosts: Vec::new(), hides_payloads: false }
    }

    /// Lets whoever has this secret, of at least 16 characters, look and act. Browsers are asked for
    /// it, and scripts send `Authorization: Bearer <token>`.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Decides on each request that has no valid token, usually from what your own authentication has
    /// put in its extensions.
    pub fn authorize(self, hook: impl Fn(&Parts) -> Access + Send + Sync + 'static) -> Self {
        Self { authorize: Some(Box::new(hook)), ..self }
    }

    /// Answers requests for this host name too. Otherwise it answers only `localhost` and IP addresses,
    /// so that no other site can point its own name here.
    pub fn allow_host(mut self, name: impl Into<String>) -> Self {
        self.hosts.push(name.into());
        self
    }

    /// Leaves payloads, metadata and headers out of every page and answer.
    pub fn hide_payloads(self) -> Self {
        Self { hides_payloads: true, ..self }
    }

    /// The router, to serve as it is or to `nest` under any path.
    pub fn router<S: Clone + Send + Sync + 'static>(self) -> Result<Router<S>, Error> {
        let Self { operator, token, authorize, hosts, hides_payloads } = self;
        let is_name = |host: &String| !host.is_empty() && !host.contains(['/', ':', ' ']);
        ensure(
            hosts.iter().all(is_name),
            "an allowed host is a name such as ops.example.com, without a scheme or port",
        )?;
        let (token, history) =
            (token.as_deref().map(Token::new).transpose()?, History::new(operator.clone()));
        let app = Arc::new(App { operator, token, authorize, hosts, hides_payloads, history });
        let asset = |kind, text| get(async move || ([(CONTENT_TYPE, kind)], text));
        Ok(pages::routes()
            .merge(api::routes())
            .route("/assets/style.css", asset("text/css", include_str!("../assets/style.css")))
            .route("/assets/live.js", asset("text/javascript", include_str!("../assets/live.js")))
            .route("/assets/icon.svg", asset("image/svg+xml", include_str!("../assets/icon.svg")))
            .layer(from_fn_with_state(app.clone(), guard::guard))
            .with_state(app))
    }
}

impl fmt::Debug for Dashboard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dashboard").field("hosts", &self.hosts).finish_non_exhaustive()
    }
}
