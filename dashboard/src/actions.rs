//! What pages and the API both do. Each action is logged, whether or not it succeeds.

use axum::http::StatusCode;
use sendoff_operations::{Dead, DeadFilter, ProjectionView, Run, Story, Verdict};
use sendoff_outbox::internal::printable;

use crate::{dashboard::App, failure::Failure, params::Params, view::Visit};

impl App {
    pub(crate) async fn story(&self, id: &str) -> Result<Story, Failure> {
        let mut story = self.operator.story(id).await?;
        if self.hides_payloads {
            story.hide_payload();
        }
        Ok(story)
    }

    pub(crate) async fn dead_letter(&self, params: &Params) -> Result<Dead, Failure> {
        let mut dead = self.operator.dead_letter(&params.holder()?, params.text("id")).await?;
        if self.hides_payloads {
            (dead.body, dead.headers) = Default::default();
        }
        Ok(dead)
    }

    pub(crate) async fn decide(
        &self,
        visit: &Visit,
        verdict: &str,
        params: &Params,
    ) -> Result<u64, Failure> {
        let verdict = match verdict {
            "retry" => Verdict::Retry,
            "discard" => Verdict::Discard,
            _ => {
                return Err(Failure::new(
                    StatusCode::NOT_FOUND,
                    "dead entries can be retried or discarded",
                ));
            }
        };
        if let Some(name) =
            ["cursor", "position", "state"].iter().find(|it| params.get(it).is_some())
        {
            return Err(Failure::invalid(format!("`{name}` does not choose dead entries")));
        }
        let (holder, filter) = (params.without_blanks()?.holder()?, params.dead_filter()?);
        if filter == (DeadFilter { limit: filter.limit, ..DeadFilter::default() })
            && !params.flag("all")?
        {
            return Err(Failure::invalid("choose some, by `id` or a filter, or say `all=true`"));
        }
        let (operator, run) =
            (self.operator.clone(), if params.flag("dry_run")? { Run::Dry } else { Run::Real });
        logged(
            visit,
            params,
            async move { operator.decide(&holder, &filter, verdict, run).await },
            u64::to_string,
        )
        .await
    }

    pub(crate) async fn command(
        &self,
        visit: &Visit,
        name: String,
        command: &str,
        params: &Params,
    ) -> Result<ProjectionView, Failure> {
        if params.get("dry_run").is_some() {
            return Err(Failure::invalid("a projection's commands have no dry run"));
        }
        let (operator, command) =
            (self.operator.clone(), params.without_blanks()?.command(command)?);
        logged(
            visit,
            params,
            async move { operator.command(&name, &command).await },
            ProjectionView::standing,
        )
        .await
    }
}

/// In a task of its own, so that a client which leaves stops neither the action nor its record.
async fn logged<T: Send + 'static>(
    visit: &Visit,
    params: &Params,
    action: impl Future<Output = Result<T, sendoff_outbox::Error>> + Send + 'static,
    summary: fn(&T) -> String,
) -> Result<T, Failure> {
    use tracing::instrument::WithSubscriber;

    let (who, path) =
        (printable(visit.operator.as_deref().unwrap_or_default()), printable(&visit.path));
    let fields = printable(&params.without("token").encoded());
    let run = async move {
        let result = action.await;
        match &result {
            Ok(done) => {
                tracing::info!(who, path, fields, result = summary(done), "an operator acted")
            }
            Err(error) => tracing::warn!(who, path, fields, %error, "an operator's action failed"),
        }
        result
    };
    let ended = tokio::spawn(run.with_current_subscriber()).await;
    Ok(ended.map_err(|panic| sendoff_outbox::Error::backend("the action", panic))??)
}
