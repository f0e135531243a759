//! Markdown tables that also line up in a terminal.

use std::time::Duration;

pub fn print(title: &str, header: &[&str], rows: &[Vec<String>]) {
    let width = |column: usize| {
        let cells = rows.iter().map(|row| row[column].as_str());
        cells.chain([header[column]]).map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..header.len()).map(width).collect();
    let header = header.iter().map(ToString::to_string).collect();
    let rule = widths.iter().map(|&width| "-".repeat(width)).collect();

    println!("\n### {title}\n");
    for row in [&header, &rule].into_iter().chain(rows) {
        let cells: Vec<_> =
            row.iter().zip(&widths).map(|(cell, &w)| format!("{cell:w$}")).collect();
        println!("| {} |", cells.join(" | "));
    }
}

/// Formats `seconds` in a suitable unit.
pub fn time(seconds: f64) -> String {
    Duration::try_from_secs_f64(seconds).map_or_else(|_| "-".into(), |time| format!("{time:.1?}"))
}
