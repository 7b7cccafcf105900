//! The report as one page that needs no other file.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotters::coord::ranged1d::ValueFormatter;
use plotters::prelude::*;

use super::figures::{Plot, Report, Table};

const STYLE: &str = "
    body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; max-width: 74rem; margin: 2rem auto; padding: 0 1rem }
    h2 { margin: 2.5rem 0 0; border-bottom: 1px solid #d0d7de }
    p { color: #57606a; margin: .4rem 0 1rem }
    svg { max-width: 100%; height: auto }
    table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
    th, td { padding: .2rem .7rem; text-align: right; white-space: nowrap }
    tbody tr:nth-child(odd) { background: #f3f5f7 }
    .missed { color: #c1121f; font-weight: 600 }
";

/// Pairs of a dark and a light one, told apart by the colour-blind too.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 90, 181),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(240, 180, 60),
    RGBColor(60, 60, 60),
    RGBColor(160, 160, 160),
];

pub(super) fn page(report: &Report) -> Result<String> {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                title { "kvferry performance" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { "kvferry performance" }
                p { (report.hardware) ", " (report.date) ". A figure is the median of alternating rounds, "
                    "and its spread is their range. CPU time is that of the whole machine." }
                @for section in &report.sections {
                    h2 { (section.title) }
                    p { (section.method) }
                    @for plot in &section.plots { (PreEscaped(svg(plot)?)) }
                    @for it in section.all_tables() { (table(&it)) }
                }
            }
        }
    };
    Ok(page.into_string())
}

fn table(table: &Table) -> Markup {
    html! {
        table {
            thead { tr { @for heading in &table.headings { th { (heading) } } } }
            tbody {
                @for row in &table.rows {
                    tr { @for cell in row { td.missed[cell.ends_with("MISSED")] { (cell) } } }
                }
            }
        }
    }
}

fn svg(plot: &Plot) -> Result<String> {
    let values = || plot.lines.iter().flat_map(|(_, values)| values).copied();
    let (least, most) = (
        values().fold(f64::MAX, f64::min),
        values().fold(0.0, f64::max),
    );
    match plot.is_logarithmic {
        true => draw(plot, (least / 2.0..most * 8.0).log_scale()),
        // With room above the lines for the legend.
        false => draw(plot, 0.0..most * 1.45),
    }
}

fn draw<Y>(plot: &Plot, y_range: Y) -> Result<String>
where
    Y: plotters::coord::ranged1d::AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
{
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (560, 380)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(&plot.title, ("sans-serif", 21))
        .margin(10)
        .margin_right(30)
        .x_label_area_size(45)
        .y_label_area_size(60)
        .build_cartesian_2d(0..plot.ticks.len() - 1, y_range)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(("sans-serif", 16))
        .x_desc(&plot.x_label)
        .y_desc(&plot.y_label)
        .x_label_formatter(&|&at| plot.ticks.get(at).cloned().unwrap_or_default())
        .y_label_formatter(&|value| format!("{}", *value as f32))
        .draw()?;
    let stride = if 2 * plot.lines.len() <= COLOURS.len() {
        2
    } else {
        1
    };
    for ((name, values), colour) in plot
        .lines
        .iter()
        .zip(COLOURS.iter().step_by(stride).cycle())
    {
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(values.iter().copied().enumerate(), style).point_size(3))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .draw()?;
    drop((chart, area));
    Ok(svg)
}

#[cfg(test)]
mod tests {
    use super::super::figures::Section;
    use super::*;

    #[test]
    fn the_name_of_a_trace_stays_text_and_plots_are_inline() {
        let mut section = Section::new("Hits", "Replays of <script>.jsonl");
        let mut plot = Plot::new("Hits", "room", "%", ["1".into(), "2".into()]);
        plot.add("<script>", [1.0, 2.0].into_iter());
        section.plots.push(plot);
        let mut report = Report::of_this_machine().unwrap();
        report.sections.push(section);
        let page = page(&report).unwrap();
        assert!(page.contains("<svg") && page.contains("&lt;script&gt;.jsonl"));
        assert!(!page.contains("<script"));
    }
}
