use std::net::{IpAddr, SocketAddr};

use sendoff::dashboard::Dashboard;
use serde_json::json;

use crate::{Context, Outcome, probes::listen, signal::stop_signal};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The port; 0 takes any that is free
    #[arg(long, env = "SENDOFF_DASHBOARD_PORT", value_name = "N", default_value_t = 7363)]
    port: u16,

    /// The address to listen on; any but loopback needs a token
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    bind: IpAddr,

    /// A secret of at least 16 characters that visitors must give, and that lets them act
    #[arg(long, env = "SENDOFF_DASHBOARD_TOKEN", hide_env_values = true)]
    token: Option<String>,

    /// Answer requests for this host name too; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,

    /// Show no payloads, metadata or headers
    #[arg(long)]
    hide_payloads: bool,
}

pub(super) async fn run(Context { servers, terminal, .. }: &Context, args: Args) -> Outcome {
    let Args { port, bind, token, allow_host, hide_payloads } = args;
    if token.is_none() && !bind.is_loopback() {
        return Err(format!("others could reach {bind}, so it needs a token; pass --token, or set SENDOFF_DASHBOARD_TOKEN").into());
    }
    let access = if token.is_some() { "" } else { ", read-only; --token allows actions" };
    let dashboard =
        token.into_iter().fold(Dashboard::new(servers.operator().await?), Dashboard::token);
    let dashboard = allow_host.into_iter().fold(dashboard, Dashboard::allow_host);
    let router = if hide_payloads { dashboard.hide_payloads() } else { dashboard }.router()?;

    let (listener, stop) = (listen(SocketAddr::new(bind, port)).await?, stop_signal()?);
    let url = format!("http://{}", listener.local_addr()?);
    terminal.show(&json!({ "url": url }), |text, _| {
        text.line(format!("the dashboard is at {url}{access}"))
    })?;
    let serve = axum::serve(listener, router.into_make_service_with_connect_info::<SocketAddr>());
    // An action that is cut short loses nothing, so no slow client is waited for.
    tokio::select! {
        served = serve => Ok(served?),
        () = stop => Ok(()),
    }
}
