//! Medians, spread and ratios, as text and as a chart.

use std::fmt::Write;
use std::path::Path;

/// The samples of one figure, for each contender.
pub struct Table {
    name: String,
    about: String,
    unit: &'static str,
    rows: Vec<(String, Vec<f64>)>,
}

pub const RATE: &str = "entries/s";

pub fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[sorted.len() / 2] + sorted[(sorted.len() - 1) / 2]) / 2.0
}

fn show(number: f64) -> String {
    match number {
        1e6.. => format!("{:.2} M", number / 1e6),
        1e4.. => format!("{:.1} k", number / 1e3),
        100.0.. => format!("{number:.0}"),
        _ => format!("{number:.2}"),
    }
}

impl Table {
    /// More is better for a unit that ends in `/s`, and less for any other.
    pub fn new(name: &str, about: &str, unit: &'static str) -> Self {
        Self { name: name.into(), about: about.into(), unit, rows: Vec::new() }
    }

    pub fn add(&mut self, contender: &str, sample: f64) {
        match self.rows.iter_mut().find(|(name, _)| name == contender) {
            Some((_, samples)) => samples.push(sample),
            None => self.rows.push((contender.into(), vec![sample])),
        }
    }

    pub fn print(&self) {
        println!("\n{}: {} ({})", self.name, self.about, self.unit);
        for (name, samples) in &self.rows {
            let (least, most) =
                samples.iter().fold((f64::MAX, f64::MIN), |(a, b), &it| (a.min(it), b.max(it)));
            let spread = format!("{} to {}", show(least), show(most));
            let ratio = self.ratio(samples).filter(|_| name != "tidelog");
            let ratio = ratio.map_or(String::new(), |ratio| format!("tidelog {ratio:.2}x"));
            println!("  {name:34} {:>9}  {spread:>22}  {ratio}", show(median(samples)));
        }
    }

    /// How many times better tidelog did than these samples.
    fn ratio(&self, samples: &[f64]) -> Option<f64> {
        let ours = median(&self.rows.iter().find(|(name, _)| name == "tidelog")?.1);
        Some(if self.unit.ends_with("/s") {
            ours / median(samples)
        } else {
            median(samples) / ours
        })
    }

    /// The one that tidelog leads least, among the bare disk's settings or among the peers.
    fn closest(&self, is_disk: bool) -> Option<(&str, f64)> {
        let rivals = self.rows.iter().filter(|(name, _)| {
            !name.starts_with("tidelog") && name.starts_with("disk") == is_disk
        });
        let ratios =
            rivals.filter_map(|(name, samples)| Some((name.as_str(), self.ratio(samples)?)));
        ratios.min_by(|a, b| a.1.total_cmp(&b.1))
    }
}

#[derive(Default)]
pub struct Report(Vec<Table>);

impl Report {
    pub fn add(&mut self, table: Table) {
        table.print();
        self.0.push(table);
    }

    pub fn finish(self, chart: Option<&Path>) {
        println!(
            "\n| | workload | tidelog | spread | best peer | ratio | of the disk |\n|---|---|---|---|---|---|---|"
        );
        let mut bars = Vec::new();
        for table in &self.0 {
            let Some((peer, ratio)) = table.closest(false).or(table.closest(true)) else {
                continue;
            };
            let samples = |who: &str| &table.rows.iter().find(|(name, _)| name == who).unwrap().1;
            let (ours, theirs) = (median(samples("tidelog")), median(samples(peer)));
            let spread = samples("tidelog")
                .iter()
                .map(|it| (it / ours - 1.0).abs() * 100.0)
                .fold(0.0, f64::max);
            let disk =
                table.closest(true).map_or(String::new(), |(_, it)| format!("{:.0}%", it * 100.0));
            let Table { name, about, unit, .. } = table;
            let (ours, theirs) = (show(ours), show(theirs));
            println!(
                "| {name} | {about} | {ours} {unit} | ±{spread:.0}% | {peer} {theirs} | {ratio:.2}x | {disk} |"
            );
            // The two Kafkas differ in durability, so each has a bar.
            let kafkas = table.rows.iter().filter(|(name, _)| name.starts_with("Kafka"));
            if kafkas.clone().next().is_none() {
                bars.push((format!("{name}: {about}"), peer, ratio));
            } else if [RATE, "p99, ms", "s"].contains(unit) && name != "X5" {
                bars.extend(kafkas.filter_map(|(peer, samples)| {
                    Some((format!("{name}: {about}"), peer.as_str(), table.ratio(samples)?))
                }));
            }
        }
        if let Some(path) = chart {
            std::fs::write(path, draw(&bars).unwrap()).unwrap();
        }
    }
}

/// One bar for each ratio, on a logarithmic scale, to the right of a line for a tie.
fn draw(bars: &[(String, &str, f64)]) -> Result<String, std::fmt::Error> {
    let (tie, height) = (600.0, 50 + 22 * bars.len());
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='1100' height='{height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='1100' height='{height}' fill='white'/>\n\
         <text x='10' y='20' font-weight='bold'>tidelog against the best peer in each workload, and against each Kafka (logarithmic, cut off at 32x)</text>\n"
    );
    for (row, (label, peer, ratio)) in bars.iter().enumerate() {
        let (y, end) = (36 + 22 * row, tie + 55.0 * ratio.log2().clamp(-1.5, 5.0));
        let (left, right, colour) =
            (end.min(tie), end.max(tie), if *ratio < 1.0 { "#c0504d" } else { "#2a7ab0" });
        writeln!(svg, "<text x='10' y='{}'>{label}</text>", y + 13)?;
        writeln!(
            svg,
            "<rect x='{left:.0}' y='{y}' width='{:.0}' height='16' fill='{colour}'/>",
            right - left
        )?;
        writeln!(svg, "<text x='{:.0}' y='{}'>{ratio:.2}x {peer}</text>", right + 6.0, y + 13)?;
    }
    writeln!(svg, "<path d='M{tie} 30V{}' stroke='black'/>\n</svg>", height - 8)?;
    Ok(svg)
}
