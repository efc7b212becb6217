use sendoff_operations::span;
use tokio::time::Instant;

use crate::{history::Sample, view::number};

const WIDTH: f64 = 300.0;
const HEIGHT: f64 = 80.0;

pub(crate) struct Chart {
    pub(crate) title: &'static str,
    pub(crate) unit: &'static str,
    pub(crate) now: String,
    pub(crate) peak: String,
    pub(crate) period: String,
    /// For an SVG polyline. It is empty until there are two points.
    pub(crate) points: String,
}

impl Chart {
    pub(crate) fn all(samples: &[Sample]) -> [Self; 3] {
        let rate = |pair: &[Sample]| {
            let (from, to) = (pair[0], pair[1]);
            (
                to.at,
                to.written.saturating_sub(from.written) as f64
                    / (to.at - from.at).as_secs_f64().max(0.001),
            )
        };
        let series =
            |value: fn(&Sample) -> f64| Vec::from_iter(samples.iter().map(|it| (it.at, value(it))));
        let count = |value: f64| number(&(value.round() as u64));
        let rates = |value: f64| if value < 10.0 { format!("{value:.1}") } else { count(value) };
        [
            Self::new(
                "Throughput",
                "written per second",
                &Vec::from_iter(samples.windows(2).map(rate)),
                rates,
            ),
            Self::new("Backlog", "not yet published", &series(|it| it.backlog as f64), count),
            Self::new("Lag", "of the slowest follower", &series(|it| it.lag_seconds), span),
        ]
    }

    fn new(
        title: &'static str,
        unit: &'static str,
        series: &[(Instant, f64)],
        text: impl Fn(f64) -> String,
    ) -> Self {
        let peak = series.iter().map(|(_, value)| *value).fold(0.0, f64::max);
        let (mut points, mut seconds) = (Vec::new(), 0.0);
        if let [(first, _), .., (last, _)] = series {
            seconds = (*last - *first).as_secs_f64().max(0.001);
            points.extend(series.iter().map(|(at, value)| {
                let (across, up) = ((*at - *first).as_secs_f64() / seconds, value / peak.max(1.0));
                format!("{:.1},{:.1}", across * WIDTH, HEIGHT - 1.0 - up * (HEIGHT - 8.0))
            }));
        }
        let now = series.last().map_or_else(|| "–".to_owned(), |(_, value)| text(*value));
        Self { title, unit, now, peak: text(peak), period: span(seconds), points: points.join(" ") }
    }
}
