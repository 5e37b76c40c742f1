//! Renders an evaluation as one self-contained HTML file: a table, and SVG plots of quality against size.

use serde_json::Value;

const TEMPLATE: &str = include_str!("report.html");

/// The size of a plot, and the margins for its axes' labels.
const WIDTH: f64 = 460.0;
const HEIGHT: f64 = 300.0;
const LEFT: f64 = 60.0;
const BOTTOM: f64 = 44.0;
const LARGEST_RADIUS: f64 = 22.0;

/// A metric that a model's result may have, at a JSON pointer.
struct Metric {
    title: &'static str,
    pointer: &'static str,
    factor: f64,
    decimals: usize,
}

const fn metric(title: &'static str, pointer: &'static str, factor: f64, decimals: usize) -> Metric {
    Metric { title, pointer, factor, decimals }
}

const SIZE: Metric = metric("Size, MB", "/bytes", 1e-6, 1);
const SPEED: Metric = metric("Decode, tokens/s", "/decodeTokensPerSecond", 1.0, 1);
const QUALITIES: [Metric; 3] = [
    metric("Suite passed, %", "/suite/passRate", 100.0, 1),
    metric("KL divergence", "/kld", 1.0, 4),
    metric("Perplexity", "/perplexity", 1.0, 2),
];

impl Metric {
    fn of(&self, model: &Value) -> Option<f64> {
        Some(model.pointer(self.pointer)?.as_f64()? * self.factor)
    }

    fn show(&self, model: &Value) -> String {
        self.of(model).map_or(String::new(), |value| format!("{value:.*}", self.decimals))
    }
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn text(value: &Value) -> String {
    escaped(value.as_str().unwrap_or_default())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Round numbers that span the values, with room for the circles at both ends.
struct Axis {
    first: f64,
    step: f64,
    steps: usize,
}

impl Axis {
    fn new(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) = values.fold((f64::MAX, f64::MIN), |(low, high), x| (low.min(x), high.max(x)));
        let padding = (0.15 * (high - low)).max(0.02 * high).max(1e-4);
        let min_step = (high - low + 2.0 * padding) / 5.0;
        let power = 10f64.powf(min_step.log10().floor());
        let step = [1.0, 2.0, 5.0]
            .into_iter()
            .map(|x| x * power)
            .find(|&step| step >= min_step)
            .unwrap_or(10.0 * power);
        let first = ((low - padding) / step).floor() * step;
        Self { first, step, steps: ((high + padding - first) / step).ceil() as usize }
    }

    fn fraction(&self, value: f64) -> f64 {
        (value - self.first) / (self.step * self.steps as f64)
    }

    /// Each tick's position, from 0 to 1, and its label. No metric is below zero.
    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        let values = (0..=self.steps).map(|at| self.first + at as f64 * self.step);
        values
            .filter(|value| *value > -self.step / 2.0)
            .map(move |value| (self.fraction(value), format!("{:.decimals$}", value.abs())))
    }
}

fn plot(models: &[&Value], quality: &Metric) -> String {
    let [sizes, qualities] =
        [&SIZE, quality].map(|it| Axis::new(models.iter().filter_map(|model| it.of(model))));
    let x = |fraction| LEFT + fraction * (WIDTH - LEFT - 20.0);
    let y = |fraction: f64| 10.0 + (1.0 - fraction) * (HEIGHT - BOTTOM - 10.0);
    let mut svg = format!(
        r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{} against size and speed">"#,
        quality.title
    );
    for (fraction, label) in sizes.ticks() {
        let at = x(fraction);
        let top = y(1.0);
        let bottom = y(0.0);
        svg += &format!(
            r#"<path d="M{at:.1} {top}V{bottom}"/><text x="{at:.1}" y="{}">{label}</text>"#,
            bottom + 12.0
        );
    }
    for (fraction, label) in qualities.ticks() {
        let at = y(fraction);
        svg += &format!(
            r#"<path d="M{LEFT} {at:.1}H{}"/><text class="end" x="{}" y="{at:.1}">{label}</text>"#,
            x(1.0),
            LEFT - 6.0
        );
    }
    svg += &format!(r#"<text x="{}" y="{}">{}</text>"#, x(0.5), HEIGHT - 10.0, SIZE.title);
    let fastest = models.iter().filter_map(|model| SPEED.of(model)).fold(1e-9, f64::max);
    for (number, model) in (1..).zip(models) {
        let [size, value, speed] = [&SIZE, quality, &SPEED].map(|it| it.of(model).unwrap_or(0.0));
        let x = x(sizes.fraction(size));
        let y = y(qualities.fraction(value));
        let radius = LARGEST_RADIUS * (speed / fastest).sqrt();
        svg += &format!(
            r#"<circle cx="{x:.1}" cy="{y:.1}" r="{radius:.1}"><title>{}: {speed:.1} tokens/s</title></circle><text x="{x:.1}" y="{y:.1}">{number}</text>"#,
            text(&model["model"])
        );
    }
    format!("<figure><figcaption>{}</figcaption>{svg}</svg></figure>\n", quality.title)
}

/// The cells are HTML.
fn table(titles: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let row = |tag: &str, cells: Vec<String>| {
        format!(
            "<tr>{}</tr>\n",
            cells.iter().map(|cell| format!("<{tag}>{cell}</{tag}>")).collect::<String>()
        )
    };
    format!(
        "<table>\n{}{}</table>\n",
        row("th", titles),
        rows.map(|cells| row("td", cells)).collect::<String>()
    )
}

fn failures(model: &Value) -> String {
    let failed: Vec<_> = items(&model["suite"]["cases"]).filter(|case| case["passed"] == false).collect();
    let cells = |case: &&Value| {
        let reasons = items(&case["failures"]).map(text).collect::<Vec<_>>().join("<br>");
        let answer = format!(r#"<pre dir="auto">{}</pre>"#, text(&case["answer"]));
        vec![format!("{} {}", case["line"], text(&case["id"])), answer, reasons]
    };
    if failed.is_empty() {
        return String::new();
    }
    let table = table(["Line", "Answer", "Why it failed"].map(String::from).into(), failed.iter().map(cells));
    format!(
        "<details><summary>{} failed {}</summary>\n{table}</details>\n",
        text(&model["model"]),
        failed.len()
    )
}

pub fn html_report(result: &Value) -> String {
    let models: Vec<_> =
        [result].into_iter().chain(items(&result["others"])).chain(result.get("baseline")).collect();
    let qualities: Vec<_> = QUALITIES.iter().filter(|quality| quality.of(result).is_some()).collect();
    let groups: Vec<_> =
        result["suite"]["groups"].as_object().into_iter().flat_map(|all| all.keys()).collect();
    let mut html = format!("<h1>{}</h1>\n", text(&result["model"]));
    html.extend(
        items(&result["missed"]).map(|miss| format!("<p class=\"missed\">Missed: {}.</p>\n", text(miss))),
    );

    let metrics = || [&SIZE, &SPEED].into_iter().chain(qualities.iter().copied());
    let titles = ["Model"]
        .into_iter()
        .chain(metrics().map(|it| it.title))
        .chain(groups.iter().map(|group| &group[..]));
    let cells = |(number, model): (usize, &&Value)| {
        let count = |group: &&String| {
            let tally = &model["suite"]["groups"][group];
            format!("{}/{}", tally["passed"], tally["total"])
        };
        let name = format!("{number}. {}", text(&model["model"]));
        [name].into_iter().chain(metrics().map(|it| it.show(model))).chain(groups.iter().map(count)).collect()
    };
    html += &table(titles.map(escaped).collect(), (1..).zip(&models).map(cells));
    html +=
        "<p>A circle's area is its model's decode speed, on the machine that made this report.</p>\n<div>\n";
    html.extend(qualities.iter().map(|quality| plot(&models, quality)));
    html += "</div>\n";
    html.extend(models.iter().map(|model| failures(model)));
    TEMPLATE.replace("</main>", &(html + "</main>"))
}
