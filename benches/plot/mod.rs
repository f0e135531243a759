//! Draws the rate and the traffic of both locks, across clients and across threads.

use std::error::Error;
use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;

use crate::common::shape::Shape;
use crate::{Outcome, Recipe};

type DrawResult = Result<(), Box<dyn Error>>;

const FONT: &str = "sans-serif";

/// The label of a horizontal axis, and the position of a shape on it.
type Axis = (&'static str, fn(Shape) -> Option<usize>);
/// A panel's title, and the metric that it shows.
type Metric = (&'static str, fn(&Outcome) -> f64);

pub fn draw(outcomes: &[Outcome], file: &Path) -> DrawResult {
    let axes: [Axis; 2] = [
        ("clients, one thread each", |shape| (shape.threads == 1).then_some(shape.clients)),
        ("threads on one client", |shape| (shape.clients == 1).then_some(shape.threads)),
    ];
    let metrics: [Metric; 3] = [
        ("Locks a second", |outcome| outcome.seconds.recip()),
        ("Watch events for each lock", |outcome| outcome.events),
        ("Requests for each lock", |outcome| outcome.requests),
    ];
    let root = SVGBackend::new(file, (880, 720)).into_drawing_area();
    root.fill(&WHITE)?;
    for (i, area) in root.split_evenly((3, 2)).iter().enumerate() {
        draw_panel(area, outcomes, axes[i % 2], metrics[i / 2], i == 1)?;
    }
    Ok(root.present()?)
}

fn draw_panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    outcomes: &[Outcome],
    (axis, position): Axis,
    (title, metric): Metric,
    has_legend: bool,
) -> DrawResult {
    let points = |recipe| -> Vec<(f64, f64)> {
        let own = outcomes.iter().filter(|outcome| outcome.recipe == recipe);
        own.filter_map(|outcome| Some((position(outcome.shape)? as f64, metric(outcome)))).collect()
    };
    let all = Recipe::BOTH.map(points).concat();
    let ticks: Vec<f64> = points(Recipe::Chain).iter().map(|point| point.0).collect();
    let (right, top) = all.iter().fold((1.0, 1.0), |max, p| (p.0.max(max.0), p.1.max(max.1)));

    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT, 19))
        .margin(14)
        .x_label_area_size(42)
        .y_label_area_size(50)
        .build_cartesian_2d(
            (0.85..right * 1.2).log_scale().with_key_points(ticks),
            0.0..top * 1.1,
        )?;
    let short = |value: &f64| (*value as f32).to_string();
    chart
        .configure_mesh()
        .x_desc(axis)
        .x_label_formatter(&short)
        .y_label_formatter(&short)
        .y_labels(6)
        .max_light_lines(0)
        .bold_line_style(RGBColor(225, 225, 225))
        .label_style((FONT, 15))
        .draw()?;
    for recipe in Recipe::BOTH {
        // These colours are distinguishable with colour blindness.
        let (label, colour) = match recipe {
            Recipe::Herd => ("herd: NaiveMutex", RGBColor(213, 94, 0)),
            Recipe::Chain => ("chain: ZkMutex", RGBColor(0, 114, 178)),
        };
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(points(recipe), style).point_size(3))?
            .label(label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    if has_legend {
        let position = SeriesLabelPosition::UpperLeft;
        chart.configure_series_labels().position(position).label_font((FONT, 15)).draw()?;
    }
    Ok(())
}
