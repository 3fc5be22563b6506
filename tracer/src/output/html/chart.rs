//! Draws series over time. Of many, it shows their range, their median and those furthest from it.

use super::markup::Markup;

const COLORS: [&str; 6] = ["c0", "c1", "c2", "c3", "c4", "c5"];
const OUTLIERS: usize = 4;
/// An outlier is this share of the chart's height from the median, in a tenth of its slices.
const APART: f64 = 0.1;

/// A value for each slice of time, where there is one.
pub struct Line {
    pub name: String,
    pub values: Vec<Option<f64>>,
}

pub struct Axes {
    pub top: f64,
    pub label: fn(f64) -> String,
    pub ticks: [String; 3],
}

/// The least round number that is not below any value.
pub fn top_of<'a>(lines: impl Iterator<Item = &'a Line>) -> f64 {
    let values = lines.flat_map(|it| &it.values).flatten();
    let most = values.fold(0.0, |most: f64, it| most.max(*it));
    let unit = 10f64.powf(most.log10().floor());
    let round = [1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 10.0].map(|it| it * unit);
    let found = round.into_iter().find(|it| *it >= most && *it > 0.0);
    found.unwrap_or(1.0)
}

/// `noun` is what several of the lines are called.
pub fn draw(html: &mut Markup, lines: &[Line], noun: &str, axes: &Axes) {
    let crowd = (lines.len() > COLORS.len()).then(|| Crowd::of(lines));
    let named = match &crowd {
        Some(crowd) => crowd.outliers(lines, axes.top),
        None => lines.iter().collect(),
    };
    html.within("div.chart", |html| {
        html.within("div.heights", |html| {
            for share in [1.0, 0.5] {
                html.element("span", (axes.label)(axes.top * share));
            }
            html.element("span", 0);
        });
        html.literal("<svg viewBox=\"0 0 100 100\" preserveAspectRatio=\"none\" role=\"img\">");
        path(html, "rule", "M0 0H100M0 50H100M0 100H100");
        if let Some(crowd) = &crowd {
            path(html, "range", &crowd.outline(axes.top));
            path(html, "median", &stroke(&crowd.median, axes.top));
        }
        for (line, color) in named.iter().zip(COLORS).rev() {
            path(html, color, &stroke(&line.values, axes.top));
        }
        html.literal("</svg>").within("div.times", |html| {
            for tick in &axes.ticks {
                html.element("span", tick);
            }
        });
    });
    html.within("p.legend", |html| {
        let all = crowd.iter().flat_map(|_| {
            let range = format!("all {} {noun}", lines.len());
            [("range", range), ("median", "their median".into())]
        });
        let own = COLORS
            .into_iter()
            .zip(named.iter().map(|it| it.name.clone()));
        for (class, name) in own.chain(all) {
            html.literal("<span><i class=\"").literal(class);
            html.literal("\"></i>").text(name).literal("</span>");
        }
    });
}

fn path(html: &mut Markup, class: &'static str, steps: &str) {
    html.literal("<path class=\"").literal(class);
    html.literal("\" d=\"").text(steps).literal("\"></path>");
}

fn point(at: usize, of: usize, value: f64, top: f64) -> String {
    let x = (at as f64 + 0.5) * 100.0 / of as f64;
    format!(
        "{x:.1} {:.1}",
        100.0 - (value / top).clamp(0.0, 1.0) * 100.0
    )
}

/// It breaks where there is no value. One that stands alone is a dot.
fn stroke(values: &[Option<f64>], top: f64) -> String {
    let steps = values.iter().enumerate().filter_map(|(at, value)| {
        let point = point(at, values.len(), (*value)?, top);
        Some(match at.checked_sub(1).and_then(|before| values[before]) {
            Some(_) => format!("L{point}"),
            None => format!("M{point}h0"),
        })
    });
    steps.collect()
}

struct Crowd {
    ranges: Vec<Option<[f64; 2]>>,
    median: Vec<Option<f64>>,
}

impl Crowd {
    fn of(lines: &[Line]) -> Self {
        let slices = (0..lines[0].values.len()).map(|at| {
            let mut all = Vec::from_iter(lines.iter().filter_map(|it| it.values[at]));
            all.sort_by(f64::total_cmp);
            let range = all.first().zip(all.last()).map(|(low, high)| [*low, *high]);
            (range, all.get(all.len() / 2).copied())
        });
        let (ranges, median) = slices.unzip();
        Self { ranges, median }
    }

    fn outline(&self, top: f64) -> String {
        let edge = |side: usize| {
            let ranges = self.ranges.iter().enumerate();
            ranges.filter_map(move |(at, it)| Some(point(at, self.ranges.len(), (*it)?[side], top)))
        };
        let points = Vec::from_iter(edge(0).chain(edge(1).rev()));
        match points.is_empty() {
            true => String::new(),
            false => format!("M{}Z", points.join("L")),
        }
    }

    fn outliers<'a>(&self, lines: &'a [Line], top: f64) -> Vec<&'a Line> {
        let distance = |line: &Line| {
            let pairs = line.values.iter().zip(&self.median);
            let apart = pairs.filter_map(|(own, usual)| Some(((*own)? - (*usual)?).abs()));
            // What lies within the noise of the others does not add up.
            let sum: f64 = apart.filter(|it| *it >= APART * top).sum();
            sum / top / line.values.len() as f64
        };
        let mut all = Vec::from_iter(lines.iter().map(|it| (distance(it), it)));
        all.sort_by(|a, b| b.0.total_cmp(&a.0));
        let least = (APART / 10.0).max(3.0 * all[all.len() / 2].0);
        let apart = all.into_iter().take_while(|it| it.0 >= least);
        apart.take(OUTLIERS).map(|it| it.1).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_a_crowd_only_the_odd_one_is_named() {
        let line = |rank: usize| {
            let usual = |at: usize| 0.6 + ((rank * 7 + at * 13) % 10) as f64 / 100.0;
            let value = |at| {
                Some(if rank == 317 && at > 60 {
                    0.1
                } else {
                    usual(at)
                })
            };
            Line {
                name: format!("<rank {rank}>"),
                values: (0..80).map(value).collect(),
            }
        };
        let lines = Vec::from_iter((0..500).map(line));
        let axes = Axes {
            top: top_of(lines.iter()),
            label: |it| it.to_string(),
            ticks: Default::default(),
        };
        let mut html = Markup::default();
        draw(&mut html, &lines, "ranks", &axes);
        let html = html.finish();
        assert!(html.contains("&lt;rank 317&gt;") && html.contains("all 500 ranks"));
        assert_eq!((html.matches("&lt;rank").count(), axes.top), (1, 0.8));
        assert!(html.len() < 6000, "{}", html.len());
    }
}
