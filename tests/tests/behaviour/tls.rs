//! Encrypted connections, with the private authority whose certificate for `localhost` each server has.

use sendoff::{
    Consumer, Error, Relay, nats::Nats, postgres::Postgres, rabbitmq::RabbitMq, redis::RedisClaimer,
};
use sendoff_tests::{Handled, Running, Step, World, servers, steps};

fn ca_file() -> String {
    servers().folder.join("tls/ca.pem").display().to_string()
}

fn by_name(url: &str) -> String {
    url.replace("127.0.0.1", "localhost").replace("nats://", "tls://")
}

#[tokio::test]
async fn an_event_crosses_all_four_servers_encrypted() {
    let (world, handled) = (World::new().await, [Handled::default(), Handled::default()]);
    let url = format!(
        "{}?sslmode=verify-full&sslrootcert={}&application_name={}",
        by_name(&servers().postgres),
        ca_file(),
        world.name
    );
    let store = Postgres::builder(&url).schema(&world.name).connect().await.unwrap();
    let claimer =
        RedisClaimer::builder(&servers().rediss).namespace(&world.name).ca_file(ca_file());
    let claimer = claimer.connect().await.unwrap();
    let rabbitmq = RabbitMq::builder(&servers().amqps).exchange(&world.name).ca_file(ca_file());
    let rabbitmq = rabbitmq.connect().await.unwrap();
    let nats = world.nats_at(&by_name(&servers().nats)).ca_file(ca_file()).connect().await.unwrap();

    let _running = (
        Running::consumer(
            Consumer::builder("a", &rabbitmq, claimer.clone()).on(handled[0].handler()),
        )
        .await,
        Running::consumer(Consumer::builder("b", &nats, claimer).on(handled[1].handler())).await,
        Running::relay(Relay::builder(&store, &rabbitmq).name("rabbitmq")).await,
        Running::relay(Relay::builder(&store, &nats).name("nats")).await,
    );
    let written: Vec<Step> = steps(3, 3);
    world.commit(&written).await;
    tokio::join!(handled[0].reach(9), handled[1].reach(9));
    let encrypted = format!(
        "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = '{}'",
        world.name
    );
    assert!(world.value::<bool>(&encrypted).await);
}

#[tokio::test]
async fn each_sslmode_checks_what_libpq_does() {
    let (address, name, ca) = (&servers().postgres, &by_name(&servers().postgres), ca_file());
    let with_mark = servers().folder.join(World::new_name());
    let saved_on_windows =
        format!("\u{feff}{}", std::fs::read_to_string(&ca).unwrap().replace('\n', "\r\n"));
    std::fs::write(&with_mark, saved_on_windows).unwrap();
    let not_the_authority = ca.replace("ca.pem", "server.pem");
    for (url, options, refusal) in [
        (address, "sslmode=require&channel_binding=disable".to_owned(), None),
        (address, "sslmode=disable&pgbouncer=true".to_owned(), None),
        (address, format!("sslmode=verify-ca&sslrootcert={ca}"), None),
        (name, format!("ssl-mode=verify-full&ssl-root-cert={}", with_mark.display()), None),
        (address, format!("sslmode=verify-full&sslrootcert={ca}"), Some("not valid for name")),
        (
            address,
            format!("sslmode=require&sslrootcert={not_the_authority}"),
            Some("UnknownIssuer"),
        ),
        (name, "sslmode=verify-full".to_owned(), Some("UnknownIssuer")),
        (name, "sslrootcert=system".to_owned(), Some("UnknownIssuer")),
        (name, "sslmode=verify-full&sslrootcert=/absent".to_owned(), Some("cannot read /absent")),
        (name, "sslmode=strict".to_owned(), Some("`sslmode` must be")),
    ] {
        let error =
            Postgres::connect(&format!("{url}?{options}")).await.err().map(|it| it.to_string());
        let fits =
            error.as_ref().zip(refusal).is_some_and(|(error, refusal)| error.contains(refusal));
        assert!(fits || error.is_none() && refusal.is_none(), "{options}: {error:?}");
    }
}

#[tokio::test]
async fn a_certificate_of_an_unknown_authority_or_another_host_is_refused() {
    let by_address = |url: &str| url.replace("localhost", "127.0.0.1");
    let (amqps, rediss, nats) = (&servers().amqps, &servers().rediss, by_name(&servers().nats));
    let errors: [(Option<Error>, _); 7] = [
        (RabbitMq::connect(amqps).await.err(), "UnknownIssuer"),
        (RedisClaimer::connect(rediss).await.err(), "UnknownIssuer"),
        (Nats::connect(&nats).await.err(), "UnknownIssuer"),
        (
            RabbitMq::builder(&by_address(amqps)).ca_file(ca_file()).connect().await.err(),
            "not valid for",
        ),
        (
            RedisClaimer::builder(&by_address(rediss)).ca_file(ca_file()).connect().await.err(),
            "not valid for",
        ),
        (
            Nats::builder(&by_address(&nats)).ca_file(ca_file()).connect().await.err(),
            "not valid for",
        ),
        (
            RabbitMq::builder(&servers().rabbitmq).ca_file(ca_file()).connect().await.err(),
            "needs an amqps://",
        ),
    ];
    for (error, expected) in errors {
        let error = error.unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
