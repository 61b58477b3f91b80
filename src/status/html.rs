//! A status as one page that needs no other file and has no script.

use super::StatusReport;
use super::curves::Curve;
use super::text::{RUN_HEADINGS, number, span};
use crate::text::inert;

const STYLE: &str = include_str!("page.css");

fn escape(text: &str) -> String {
    inert(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn cells(tag: &str, texts: &[String]) -> String {
    texts.iter().map(|text| format!("<{tag}>{}</{tag}>", escape(text))).collect()
}

fn chart(curve: &Curve) -> String {
    let points =
        curve.shares().map(|[x, y]| format!("{:.1},{:.1} ", 58.0 + 294.0 * x, 150.0 - 140.0 * y));
    let points = Vec::from_iter(points);
    let (x, y) = points.last().and_then(|it| it.trim().split_once(',')).unwrap_or_default();
    let [[first, last], [low, high]] = curve.bounds();
    let labels = [(14, high), (84, low / 2.0 + high / 2.0), (154, low)]
        .map(|(y, value)| format!("<text x=52 y={y} text-anchor=end>{}</text>", number(value)));
    format!(
        "<figure><figcaption>{} <b>{}</b></figcaption><svg viewBox='0 0 360 172'>\
         <path d='M58 10H352M58 80H352M58 150H352'/>{}\
         <text x=58 y=168>step {first:.0}</text><text x=352 y=168 text-anchor=end>{last:.0}</text>\
         <polyline points='{}'/><circle cx='{x}' cy='{y}' r='2.5'/></svg></figure>\n",
        escape(&curve.name),
        number(curve.latest),
        labels.concat(),
        points.concat(),
    )
}

fn timeline(status: &StatusReport) -> String {
    let longest = status.runs.iter().map(|run| run.seconds).fold(1e-3, f64::max);
    let rows = status.runs.iter().map(|run| {
        let bars = run.spans.iter().map(|it| {
            let (seconds, on) = (it.to - it.from, it.spent_on);
            let width = 100.0 * seconds / longest;
            format!(
                "<i class={on:?} style='width:{width:.3}%' title='{}: {}'></i>",
                on.name(),
                span(seconds)
            )
        });
        format!("<span>run {}</span><div>{}</div>\n", run.run, String::from_iter(bars))
    });
    let legend = status
        .seconds
        .iter()
        .map(|(on, &it)| format!("<span><i class={on:?}></i>{} {}</span>", on.name(), span(it)));
    format!(
        "<div class=timeline>{}</div><p class=legend>{}</p>",
        String::from_iter(rows),
        String::from_iter(legend)
    )
}

pub fn render(status: &StatusReport) -> String {
    let facts = status
        .facts()
        .into_iter()
        .map(|[label, text]| cells("dt", &[label]) + &cells("dd", &[text]));
    let runs =
        status.runs.iter().map(|run| format!("<tr>{}</tr>\n", cells("td", &status.row(run))));
    let failure = status
        .failure()
        .map(|(heading, text)| format!("<h2>{heading}</h2><pre>{}</pre>", escape(text)));
    let charts = String::from_iter(status.curves.iter().filter(|it| it.name != "epoch").map(chart));
    let charts =
        (!charts.is_empty()).then(|| format!("<h2>curves</h2><div class=charts>{charts}</div>"));
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8>\
         <meta name=viewport content='width=device-width'><title>{name}</title>\n<style>\n{STYLE}</style>\n\
         <h1>{name}</h1><p class='state {:?}'>{}</p><dl>{}</dl>\n{}\n<h2>runs</h2>{}\n\
         <div class=scroll><table><tr>{}</tr>\n{}</table></div>{}</html>\n",
        status.state,
        escape(&status.headline()),
        String::from_iter(facts),
        charts.unwrap_or_default(),
        timeline(status),
        cells("th", &RUN_HEADINGS.map(String::from)),
        String::from_iter(runs),
        failure.unwrap_or_default(),
        name = escape(&status.run_dir),
    )
}
