use std::time::Duration;

use sendoff::operations::{Finding, Severity};

use crate::{Context, Outcome, Unwell};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How long a transaction may be open before it is a finding
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    long_transaction: Duration,
}

pub(super) async fn run(Context { servers, terminal, .. }: &Context, args: Args) -> Outcome {
    let findings = match servers.connect().await {
        Err(error) => vec![Finding::failed("postgres", &error)],
        Ok(store) => {
            let (mut operator, mut unreachable) = (servers.operator_of(&store)?, None);
            if let Some(redis) = servers.redis() {
                match redis.connect().await {
                    Ok(claimer) => operator = operator.claimer(claimer),
                    Err(error) => unreachable = Some(Finding::failed("claims", &error)),
                }
            }
            operator.doctor(args.long_transaction).await.into_iter().chain(unreachable).collect()
        }
    };
    terminal.show(&findings[..], |text, findings| text.findings(findings))?;
    if findings.iter().any(|it| it.severity == Severity::Problem) {
        Err(Unwell.into())
    } else {
        Ok(())
    }
}
