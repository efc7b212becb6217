//! Who may do what, and the JSON API.

use std::net::SocketAddr;

use reqwest::RequestBuilder;
use sendoff::{
    Entry,
    dashboard::{Access, Dashboard},
    operations::Operator,
};
use sendoff_tests::{Running, Transport, World, models, steps};
use serde_json::Value;

use crate::harness::{Billing, Cli, Served, each, http, line_with};

pub(crate) const TOKEN: &str = "a-token-of-enough-length";

pub(crate) async fn serve(cli: &Cli<'_>, flags: &str) -> (Served, String) {
    let mut served = Served::start(&mut cli.command(&format!("dashboard --port 0 --json{flags}")));
    let url = served.json().await["url"].as_str().unwrap().to_owned();
    (served, url)
}

async fn answer(request: RequestBuilder) -> (u16, String) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

#[tokio::test]
async fn without_a_token_it_is_read_only_and_for_this_machine_alone() {
    let world = World::new().await;
    let (cli, client) = (Cli(&world, Transport::Postgres), http());
    cli.expect("dashboard --bind 0.0.0.0", 1, "needs a token").await;
    cli.expect("dashboard --token short", 1, "at least 16 characters").await;
    let (_served, url) = serve(&cli, "").await;
    assert!(url.starts_with("http://127.0.0.1:"));
    for (page, hint) in [
        ("", "None has run yet"),
        ("entries", "The journal is empty"),
        ("dead", "Nothing is dead"),
        ("projections", "No projections yet"),
    ] {
        let (status, text) = answer(client.get(format!("{url}/{page}"))).await;
        assert!(status == 200 && text.contains(hint) && !text.contains("://"), "{text}");
    }

    let script = "<script>alert(1)</script>";
    let entry =
        Entry::raw("t", format!("\"{script}\"")).id("a/b").key(script).metadata(script, script);
    world.commit_entries(&[entry.build().unwrap()]).await;
    for page in [
        "entries",
        "entries/a/b",
        "entries/a%2Fb",
        "entries?id=a/b",
        "entries?key=%22%3E%3Cscript%3Ealert(1)",
    ] {
        let (status, text) = answer(client.get(format!("{url}/{page}"))).await;
        assert!(status == 200 && text.contains("alert(1)") && !text.contains("<script>"), "{text}");
    }
    let get = |page: &str| client.get(format!("{url}/{page}"));
    for (request, expected) in [
        (get("").header("host", "localhost:1"), 200),
        (get("api/status").header("host", "other.example"), 403),
        (get("api/status").header("x-forwarded-for", "192.0.2.1"), 403),
        (client.post(format!("{url}/api/dead/retry?relay=default&all=true")), 403),
        (client.post(format!("{url}/projections/any/pause")), 403),
        (get("entries/none"), 404),
        (get("nowhere"), 404),
        (get("entries?since=soon"), 400),
        (get("api/entries?tpoic=t"), 400),
        (get("api/entries?key=%00"), 400),
        (get("api/entries?cursor=18446744073709551615"), 400),
    ] {
        let (status, text) = answer(request).await;
        assert_eq!(status, expected, "{text}");
    }
}

#[tokio::test]
async fn a_token_allows_actions_which_are_logged_and_never_cross_site() {
    let world = World::new().await;
    let (cli, client) = (Cli(&world, Transport::Postgres), http());
    let billing = Billing::start(&world, Transport::Postgres).await;
    Running::coordinator(world.coordinator(models::reduced()).await).await.stop().await;
    world.commit(&steps(1, 2)).await;
    billing.running.dead_letters(2).await;
    let (mut served, url) =
        serve(&cli, &format!(" --token {TOKEN} --allow-host ops.example --hide-payloads")).await;
    let get = |path: &str| client.get(format!("{url}/{path}")).bearer_auth(TOKEN);
    let post = |path: &str| client.post(format!("{url}/api/{path}")).bearer_auth(TOKEN);
    let retry = "dead/retry?group=billing&all=true";
    for (request, expected) in [
        (client.get(format!("{url}/api/status")), 401),
        (client.get(&url).bearer_auth("another-token-of-enough-length"), 401),
        (client.post(format!("{url}/login")).body("token=wrong"), 401),
        (get("").header("host", "OPS.example"), 200),
        (get("").header("host", "other.example"), 403),
        (post(retry).header("sec-fetch-site", "cross-site"), 403),
        (post(retry).header("sec-fetch-site", "same-site"), 403),
        (post(retry).header("origin", "http://127.0.0.1:1"), 403),
        (post(retry).header("origin", "null"), 403),
        (get(&format!("api/{retry}")), 405),
        (post("dead/discard?group=billing"), 400),
        (post("dead/discard?group=billing&topic=step&id="), 400),
        (post("projections/digests/rebuild").body(r#"{"tenant":"acme"}"#), 400),
        (post("projections/other/rebuild"), 404),
    ] {
        let (status, text) = answer(request).await;
        assert_eq!(status, expected, "{text}");
    }
    let json = async |request| serde_json::from_str::<Value>(&answer(request).await.1).unwrap();
    let dead = json(get("api/dead?group=billing")).await;
    let ids = each(&dead, "id");
    for path in [format!("entries/{}", ids[0]), format!("dead/letter?group=billing&id={}", ids[0])]
    {
        for prefix in ["", "api/"] {
            let (status, text) = answer(get(&format!("{prefix}{path}"))).await;
            assert!(
                status == 200 && text.contains("has expired") && !text.contains(":0}"),
                "{text}"
            );
        }
    }

    let (status, snapshot) =
        answer(post("projections/digests/rebuild").header("origin", &url)).await;
    let snapshot: Value = serde_json::from_str(&snapshot).unwrap();
    assert!(
        status == 202 && snapshot["phase"] == "stopped" && snapshot["pending_events"] == 2,
        "{snapshot}"
    );
    assert_eq!(answer(post("projections/digests/rebuild")).await.0, 409);
    billing.fix();
    assert_eq!(json(post(retry)).await["count"], 2);
    billing.handled.reach(2).await;
    for part in
        ["refused an action", "/api/projections/digests/rebuild", "an operator's action failed"]
    {
        line_with(&mut served.log, part).await;
    }
    assert!(line_with(&mut served.log, "/api/dead/retry").await.contains("group=billing"));
}

#[tokio::test]
async fn a_mounted_router_links_under_its_path_and_asks_its_hook() {
    let (world, client) = (World::new().await, http());
    let dashboard = || Dashboard::new(Operator::new(&world.store));
    let guarded = dashboard().authorize(|request| {
        match request.headers.get("x-role").map(|it| it.as_bytes()) {
            Some(b"admin") => Access::Operator("ann".to_owned()),
            Some(_) => Access::ReadOnly,
            None => Access::Denied,
        }
    });
    let app = axum::Router::new()
        .nest("/admin/outbox", guarded.router().unwrap())
        .nest("/open", dashboard().router().unwrap());
    let listener =
        tokio::net::TcpListener::bind(SocketAddr::from(([127, 0, 0, 1], 0))).await.unwrap();
    let root = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());

    let (status, text) = answer(client.get(format!("{root}/open"))).await;
    assert!(status == 403 && text.contains("into_make_service_with_connect_info"));
    let url = format!("{root}/admin/outbox");
    assert_eq!(answer(client.get(&url)).await.0, 403);
    for page in ["", "/entries"] {
        let (status, text) =
            answer(client.get(format!("{url}{page}")).header("x-role", "guest")).await;
        assert!(
            status == 200
                && text
                    .split("href=\"")
                    .skip(1)
                    .all(|it| it.starts_with("/admin/outbox") || it.starts_with('#')),
            "{text}"
        );
    }
    let pause =
        |role| client.post(format!("{url}/api/projections/none/pause")).header("x-role", role);
    assert_eq!((answer(pause("guest")).await.0, answer(pause("admin")).await.0), (403, 404));
}
