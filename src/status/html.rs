//! A status as one page that needs no other file and has no script.

use ddpl_shared::text::inert;

use super::comparison::Comparison;
use super::curves::Curve;
use super::text::{RUN_HEADINGS, number};
use super::{StatusReport, performance};
use crate::record::runs::{TimeSpan, span};

const STYLE: &str = include_str!("page.css");

fn escape(text: &str) -> String {
    inert(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn cells(tag: &str, texts: &[String]) -> String {
    texts.iter().map(|text| format!("<{tag}>{}</{tag}>", escape(text))).collect()
}

/// There are twelve colours, which then repeat with dashes.
fn pen(index: usize) -> String {
    format!("class='pen{} dash{}'", index % 12, index / 12 % 3)
}

/// Each curve has the number of its pen, and what its line says under the pointer.
fn chart(caption: &str, curves: &[(usize, &str, &Curve)]) -> String {
    let all = curves.iter().map(|(_, _, curve)| curve.bounds());
    let widen = |a: [[f64; 2]; 2], b: [[f64; 2]; 2]| {
        [0, 1].map(|at| [a[at][0].min(b[at][0]), a[at][1].max(b[at][1])])
    };
    let bounds @ [[first, last], [low, high]] = all.reduce(widen).unwrap_or_default();
    let lines = curves.iter().map(|&(index, title, curve)| {
        let points = curve
            .shares(bounds)
            .map(|[x, y]| format!("{:.1},{:.1} ", 58.0 + 294.0 * x, 150.0 - 140.0 * y));
        let points = Vec::from_iter(points);
        let (x, y) =
            points.last().and_then(|point| point.trim().split_once(',')).unwrap_or_default();
        format!(
            "<g {}><title>{}</title><polyline points='{}'/><circle cx='{x}' cy='{y}' r='2.5'/></g>",
            pen(index),
            escape(title),
            points.concat()
        )
    });
    let labels = [(14, high), (84, low / 2.0 + high / 2.0), (154, low)]
        .map(|(y, value)| format!("<text x=52 y={y} text-anchor=end>{}</text>", number(value)));
    format!(
        "<figure><figcaption>{caption}</figcaption><svg viewBox='0 0 360 172'>\
         <path d='M58 10H352M58 80H352M58 150H352'/>{}\
         <text x=58 y=168>step {first:.0}</text><text x=352 y=168 text-anchor=end>{last:.0}</text>\
         {}</svg></figure>\n",
        labels.concat(),
        String::from_iter(lines),
    )
}

fn page(title: &str, body: &str) -> String {
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8>\
         <meta name=viewport content='width=device-width'><title>{title}</title>\n<style>\n{STYLE}</style>\n\
         <h1>{title}</h1>{body}</html>\n",
        title = escape(title),
    )
}

pub fn render_comparison(comparison: &Comparison) -> String {
    let rows = comparison.rows().into_iter().enumerate().map(|(at, row)| match at.checked_sub(1) {
        None => format!("<tr><th></th>{}</tr>\n", cells("th", &row)),
        Some(index) => format!(
            "<tr><td><svg class=key viewBox='0 0 28 8'><g {}><polyline points='0,4 28,4'/></g></svg></td>{}</tr>\n",
            pen(index),
            cells("td", &row)
        ),
    });
    let charts = comparison.metrics().into_iter().filter(|&name| name != "epoch").map(|name| {
        let curves = comparison.0.iter().enumerate().filter_map(|(index, run)| {
            Some((
                index,
                &*run.status.name,
                run.status.curves.iter().find(|curve| curve.name == name)?,
            ))
        });
        chart(&escape(name), &Vec::from_iter(curves))
    });
    let body = format!(
        "<div class=scroll><table>{}</table></div><ul>{}</ul>\n<div class='charts wide'>{}</div>",
        String::from_iter(rows),
        cells("li", &comparison.remarks()),
        String::from_iter(charts)
    );
    page(&format!("{} runs", comparison.0.len()), &body)
}

fn timeline(status: &StatusReport) -> String {
    let longest = status.runs.iter().map(|run| run.seconds).fold(1e-3, f64::max);
    let rows = status.runs.iter().map(|run| {
        let bars = run.spans.iter().map(|&TimeSpan { spent_on, from, to }| {
            let width = 100.0 * (to - from) / longest;
            let title = format!("{}: {}", spent_on.name(), span(to - from));
            format!("<i class={spent_on:?} style='width:{width:.3}%' title='{title}'></i>")
        });
        format!("<span>run {}</span><div>{}</div>\n", run.run, String::from_iter(bars))
    });
    let legend = status.seconds.iter().map(|(on, &seconds)| {
        format!("<span><i class={on:?}></i>{} {}</span>", on.name(), span(seconds))
    });
    format!(
        "<div class=timeline>{}</div><p class=legend>{}</p>",
        String::from_iter(rows),
        String::from_iter(legend)
    )
}

/// A section with nothing in it is left out.
fn section(heading: &str, tag: &str, class: &str, body: String) -> String {
    if body.is_empty() {
        body
    } else {
        format!("<h2>{heading}</h2><{tag} class={class}>{body}</{tag}>")
    }
}

pub fn render(status: &StatusReport) -> String {
    let facts = status.facts().into_iter();
    let facts = facts.map(|[label, text]| cells("dt", &[label]) + &cells("dd", &[text]));
    let runs =
        status.runs.iter().map(|run| format!("<tr>{}</tr>\n", cells("td", &status.row(run))));
    let failure = status
        .failure()
        .map(|(heading, text)| format!("<h2>{heading}</h2><pre>{}</pre>", escape(text)));
    let charts = status.curves.iter().filter(|curve| curve.name != "epoch").map(|curve| {
        let caption = format!("{} <b>{}</b>", escape(&curve.name), number(curve.latest));
        chart(&caption, &[(0, &curve.name, curve)])
    });
    let findings = status.findings.iter().map(|finding| {
        format!("<li>{}<span>{}</span></li>", escape(&finding.evidence), escape(&finding.remedy))
    });
    let body = format!(
        "<p class='state {:?}'>{}</p><dl>{}</dl>\n{}{}{}\n<h2>runs</h2>{}\n\
         <div class=scroll><table><tr>{}</tr>\n{}</table></div>{}",
        status.state,
        escape(&status.headline()),
        String::from_iter(facts),
        section("findings", "ul", "findings", findings.collect()),
        section("curves", "div", "charts", charts.collect()),
        performance::charts(&status.performance),
        timeline(status),
        cells("th", &RUN_HEADINGS.map(String::from)),
        String::from_iter(runs),
        failure.unwrap_or_default(),
    );
    page(&status.run_dir, &body)
}
