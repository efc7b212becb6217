//! The dashboard in headless Chromium, through its WebDriver.

use reqwest::Method;
use sendoff_tests::{Transport, World, eventually, steps, until};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    dashboard::{TOKEN, serve},
    harness::{Billing, Cli, Served, http, line_with},
};

struct Browser {
    session: String,
    _driver: Served,
}

impl Browser {
    async fn start(world: &World) -> Self {
        let mut driver = Served::start(Command::new("chromedriver").arg("--port=0"));
        let line = line_with(&mut driver.out, "started successfully on port").await;
        let port = line.trim_end_matches('.').rsplit(' ').next().unwrap();
        let profile = format!(
            "--user-data-dir={}",
            sendoff_tests::servers().folder.join(&world.name).display()
        );
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            // The browser then ends with its driver, also when the test fails.
            "--remote-debugging-pipe",
            &profile,
        ];
        if Command::new("id").arg("-u").output().await.unwrap().stdout == b"0\n" {
            flags.push("--no-sandbox");
        }
        let mut browser =
            Self { session: format!("http://127.0.0.1:{port}/session"), _driver: driver };
        let options = json!({ "goog:chromeOptions": { "args": flags }, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let session =
            browser.post("", json!({ "capabilities": { "alwaysMatch": options } })).await.unwrap();
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    async fn call(&self, method: Method, path: &str, body: Value) -> Result<Value, Value> {
        let response = http()
            .request(method, format!("{}{path}", self.session))
            .body(body.to_string())
            .send()
            .await
            .unwrap();
        let is_success = response.status().is_success();
        let value =
            serde_json::from_str::<Value>(&response.text().await.unwrap()).unwrap()["value"].take();
        if is_success { Ok(value) } else { Err(value) }
    }

    async fn post(&self, path: &str, body: Value) -> Result<Value, Value> {
        self.call(Method::POST, path, body).await
    }

    /// Waits for an element, since a page may be loading or refreshing, and does something with it.
    async fn on(&self, xpath: &str, action: &str, body: Value) {
        let act = async || {
            let found =
                self.post("/element", json!({ "using": "xpath", "value": xpath })).await.ok()?;
            let id = found.as_object()?.values().next()?.as_str()?;
            self.post(&format!("/element/{id}/{action}"), body.clone()).await.ok()
        };
        eventually(xpath, act).await;
    }

    async fn click(&self, xpath: &str) {
        self.on(xpath, "click", json!({})).await;
    }

    async fn sees(&self, text: &str) {
        let read = json!({ "script": "return document.body.innerText", "args": [] });
        let shows = async || {
            self.post("/execute/sync", read.clone())
                .await
                .is_ok_and(|it| it.as_str().is_some_and(|it| it.contains(text)))
        };
        until(&format!("the page shows {text:?}"), shows).await;
    }
}

#[tokio::test]
async fn a_dead_letter_is_found_redriven_and_handled() {
    const ENTER: char = '\u{e007}';
    let (world, transport) = (World::new().await, Transport::RabbitMq);
    let (billing, _relay) = (Billing::start(&world, transport).await, world.feed(transport).await);
    let (_served, url) = serve(&Cli(&world, transport), &format!(" --token {TOKEN}")).await;
    let browser = Browser::start(&world).await;
    browser.post("/url", json!({ "url": url })).await.unwrap();
    browser
        .on("//input[@name='token']", "value", json!({ "text": format!("{TOKEN}{ENTER}") }))
        .await;
    browser.sees("Nothing is stuck").await;

    world.commit(&steps(1, 4)).await;
    browser.sees("billing has 4 dead letters").await;
    browser.sees("peak").await;
    browser.click("//a[span='Dead']").await;
    browser.sees("the <b>bank</b> says no").await;
    browser.click("//a[contains(., 'card # has expired')]").await;
    browser.click("//tr[contains(., 'card 2 has expired')]//a").await;
    browser.click("//a[.='Its story in this journal']").await;
    browser.sees("dead-lettered on rabbitmq").await;

    billing.fix();
    browser.on("//button[.='Retry it']", "value", json!({ "text": ENTER })).await;
    browser.sees("Sent back for another try: 1").await;
    billing.handled.reach(1).await;
    assert_eq!(billing.handled.steps()[0].n, 2);

    browser.click("//li[contains(., 'bank')]//button[.='Retry these']").await;
    billing.handled.reach(3).await;
    browser.sees("Sent back for another try: 2").await;
    browser.click("//a[.='List']").await;
    browser.click("//input[@id='all']").await;
    browser.click("//summary[.='Discard…']").await;
    browser.click("//button[.='Discard selected']").await;
    browser.sees("Nothing is dead").await;

    let errors = browser.post("/se/log", json!({ "type": "browser" })).await.unwrap();
    assert!(
        errors.as_array().unwrap().iter().all(|it| it["message"].as_str().unwrap().contains("401")),
        "{errors}"
    );
    browser.call(Method::DELETE, "", json!({})).await.unwrap();
}
