use sendoff_tests::{World, servers};

use crate::harness::{run, sendoff};

#[tokio::test]
async fn a_file_gives_way_to_the_environment_and_to_flags() {
    let folder = servers().folder.join(World::new_name());
    std::fs::create_dir(&folder).unwrap();
    let url = &servers().postgres;
    let text = format!(
        "\u{feff}database-url = \"{url}\"\r\nschema = \"in_file\"\r\n[relay]\r\nbatch_size = 0\r\njournal_only = [\"a\", \"b\"]\r\n"
    );
    std::fs::write(folder.join("sendoff.toml"), text).unwrap();
    let status = async |flags: &[&str], environment: Option<(&str, &str)>| {
        run(sendoff(&["migrate", "status"]).args(flags).envs(environment).current_dir(&folder))
            .await
            .1
    };
    let variable = Some(("SENDOFF_SCHEMA", "in_variable"));
    assert!(status(&[], None).await.contains("`in_file`"));
    assert!(status(&[], variable).await.contains("`in_variable`"));
    assert!(status(&["--schema", "in_flag"], variable).await.contains("`in_flag`"));

    let world = World::new().await;
    let mut relay = sendoff(&["relay", "--schema", &world.name, "--nats-url", &servers().nats]);
    let (code, output) = run(relay.env("SENDOFF_CONFIG", folder.join("sendoff.toml"))).await;
    assert!(code == 1 && output.contains("must be from 1"), "{output}");
}

#[tokio::test]
async fn a_mistake_in_a_file_is_named_without_its_line() {
    let file = servers().folder.join(World::new_name());
    for (text, expected) in [
        (
            &b"databse_url = 'hunter2'"[..],
            "no key `databse_url`; did you mean `database_url`, above any table?",
        ),
        (
            b"[relay]\namqp_url = 'hunter2'",
            "no key `relay.amqp_url`; did you mean `amqp_url`, above any table?",
        ),
        (b"lease = '5s'", "did you mean `lease`, under [relay]?"),
        (b"[relays]", "did you mean `relay`, as a table?"),
        (b"[relay]\nlease = 'soon'", "`relay.lease` has an invalid value 'soon'"),
        (b"[dashboard]\nhide_payloads = 'yes'", "must be true or false"),
        (b"schema = ['a']", "`schema` must be one string"),
        (b"\ndatabase_url = postgres://me:hunter2@host", "line 2"),
        (b"\xff\xfea\0", "save it as UTF-8"),
    ] {
        std::fs::write(&file, text).unwrap();
        let (code, output) = run(sendoff(&["status", "--config"]).arg(&file)).await;
        assert!(code == 1 && output.contains(expected) && !output.contains("hunter2"), "{output}");
    }
    assert!(
        run(&mut sendoff(&["status", "--config", "absent.toml"]))
            .await
            .1
            .contains("absent.toml: No such file")
    );
}

#[tokio::test]
async fn completions_name_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        let (code, script) = run(&mut sendoff(&["completions", shell])).await;
        assert!(code == 0 && script.contains("redrive") && script.contains("dry-run"));
    }
}
