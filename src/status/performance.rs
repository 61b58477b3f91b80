//! Where the steps' time goes, in words and in the page's pictures.

use ddpl_shared::text::byte_size;

use crate::performance::{percent, step_time};
use crate::record::performance::{MarkKind, PerformanceRecord, RankGroup, StepSplit, Timeline};
use crate::record::runs::span;

/// The plot's place in the picture.
const LEFT: f64 = 58.0;
const WIDTH: f64 = 462.0;
const TOP: f64 = 10.0;
const HEIGHT: f64 = 140.0;
const PART_CLASSES: [&str; 3] = ["Work", "Data", "Peers"];
const PART_NAMES: [&str; 3] = ["own work", "waiting for data", "waiting for other ranks"];

/// Returns each fact with its label.
pub fn facts(record: &PerformanceRecord) -> Vec<[String; 2]> {
    let (mut facts, mut split) = (Vec::new(), StepSplit::default());
    for group in &record.ranks {
        split += group.split;
    }
    if split.total() > 0.0 {
        let whole: f64 = split.means().iter().sum();
        let parts = split.means().into_iter().zip(PART_NAMES);
        let parts = parts.filter(|&(part, _)| part >= 0.005 * whole);
        let parts = parts.map(|(part, name)| format!("{} {name}", percent(part / whole)));
        let text = format!("{}: {}", step_time(whole), Vec::from_iter(parts).join(", "));
        facts.push(["a step".into(), text]);
    }
    if let Some(machine) = &record.machine {
        let [used, limit] = [machine.memory.used, machine.memory.limit].map(byte_size);
        let (read, written) = (machine.bytes_read_per_s / 1e6, machine.bytes_written_per_s / 1e6);
        let text = format!(
            "{:.1} of {} CPUs busy; {used} of {limit} on {}; {read:.1} MB/s read, {written:.1} written",
            machine.busy_cpus, machine.cpus, machine.fullest_node
        );
        facts.push(["machine".into(), text]);
    }
    if let Some(gpus) = record.gpus {
        let [used, limit] = [gpus.memory.used, gpus.memory.limit].map(byte_size);
        let (count, busy, watts) = (gpus.count, percent(gpus.busy), gpus.watts);
        let mut text = format!("{count}, {busy} busy; up to {used} of {limit}");
        // Not every GPU or driver tells its power.
        if watts > 0.0 {
            text += &format!("; {watts:.0} W each");
        }
        facts.push(["GPUs".into(), text]);
    }
    facts
}

/// `highest` and `middle` label the vertical axis, and `ends` the other.
fn figure(
    caption: &str,
    [highest, middle]: [String; 2],
    [from, to]: [String; 2],
    body: &str,
) -> String {
    format!(
        "<figure><figcaption>{caption}</figcaption><svg viewBox='0 0 528 172'>\
         <path d='M58 10H520M58 80H520M58 150H520'/>{body}\
         <text x=52 y=14 text-anchor=end>{highest}</text><text x=52 y=84 text-anchor=end>{middle}</text>\
         <text x=52 y=154 text-anchor=end>0</text>\
         <text x=58 y=168>{from}</text><text x=520 y=168 text-anchor=end>{to}</text></svg></figure>\n"
    )
}

/// A bar has its place and its width as shares of the plot's, and what it says under the pointer.
fn stacked_bars(bars: &[(f64, f64, String, StepSplit)]) -> ([String; 2], String) {
    let highest = bars.iter().map(|(.., split)| split.means().iter().sum()).fold(1e-6, f64::max);
    let drawn = bars.iter().map(|(at, width, title, split)| {
        let (x, width, mut y) = (LEFT + WIDTH * at, WIDTH * width, TOP + HEIGHT);
        let parts = split.means().into_iter().zip(PART_CLASSES).map(|(part, class)| {
            let height = HEIGHT * part / highest;
            y -= height;
            format!("<rect class={class} x={x:.1} y={y:.1} width={width:.2} height={height:.1} />")
        });
        let times = split
            .means()
            .into_iter()
            .zip(PART_NAMES)
            .map(|(part, name)| format!("\n{} {name}", step_time(part)));
        format!(
            "<g><title>{title}{}</title>{}</g>",
            String::from_iter(times),
            String::from_iter(parts)
        )
    });
    ([highest, highest / 2.0].map(step_time), drawn.collect())
}

fn by_rank(ranks: &[RankGroup], slow_ranks: &[u32]) -> Option<String> {
    let (width, last) = (1.0 / ranks.len() as f64, ranks.last()?.last);
    let bars = Vec::from_iter(ranks.iter().enumerate().map(|(at, group)| {
        let mut title = format!("rank {}", group.slowest);
        if group.first < group.last {
            title += &format!(", the slowest of {} to {}", group.first, group.last);
        }
        (width * (at as f64 + 0.1), 0.8 * width, title, group.split)
    }));
    let (scale, mut body) = stacked_bars(&bars);
    let mut free_from = 0.0;
    for (at, RankGroup { slowest, .. }) in ranks.iter().enumerate() {
        let x = LEFT + WIDTH * width * (at as f64 + 0.5);
        if slow_ranks.contains(slowest) && x >= free_from {
            body += &format!("<text class=slow x={x:.1} y=8 text-anchor=middle>{slowest}</text>");
            free_from = x + 28.0;
        }
    }
    let size = ranks[0].last.saturating_sub(ranks[0].first) + 1;
    let note =
        if size > 1 { format!("; each bar is the slowest of {size}") } else { String::new() };
    let ends = [format!("rank {}", ranks[0].first), last.to_string()];
    Some(figure(&format!("a step by rank{note}"), scale, ends, &body))
}

/// Draws a figure along the timeline, and marks its restarts and requeues.
fn over_time(caption: &str, scale: [String; 2], timeline: &Timeline, body: &str) -> String {
    let end = timeline.spacing() * timeline.moments.len() as f64;
    let marks = timeline.marks.iter().map(|&(at, kind)| {
        let (x, name) = (LEFT + WIDTH * at / end, if kind == MarkKind::Restart { "restart" } else { "new run" });
        format!("<line class={kind:?} x1={x:.1} x2={x:.1} y1=4 y2=154><title>{name}, after {}</title></line>", span(at))
    });
    let body = format!("{body}{}", String::from_iter(marks));
    figure(caption, scale, ["start".into(), span(end)], &body)
}

fn split_over_time(timeline: &Timeline) -> Option<String> {
    let width = 1.0 / timeline.moments.len() as f64;
    let moments = timeline.moments.iter().enumerate().filter(|(_, moment)| moment.split.steps > 0);
    let bars = Vec::from_iter(moments.map(|(at, moment)| {
        let title = format!("after {}", span(at as f64 * timeline.spacing()));
        (width * at as f64, width, title, moment.split)
    }));
    let (scale, body) = stacked_bars(&bars);
    (!bars.is_empty())
        .then(|| over_time("a step over time, the mean of all ranks", scale, timeline, &body))
}

fn gpus_over_time(timeline: &Timeline) -> Option<String> {
    let sampled = || timeline.moments.iter().enumerate().filter(|(_, moment)| moment.gpus[0] > 0.0);
    sampled().next()?;
    let line = |sum: usize, pen| {
        let points = sampled().map(|(at, moment)| {
            let x = LEFT + WIDTH * (at as f64 + 0.5) / timeline.moments.len() as f64;
            let share = moment.gpus[sum] / moment.gpus[0];
            format!("{x:.1},{:.1} ", TOP + HEIGHT * (1.0 - share))
        });
        format!("<polyline class={pen} points='{}'/>", String::from_iter(points))
    };
    let caption =
        "GPU use: <span class=pen0>the mean</span> and <span class=pen1>the lowest</span>";
    let body = line(2, "pen1") + &line(1, "pen0");
    Some(over_time(caption, [1.0, 0.5].map(percent), timeline, &body))
}

pub fn charts(record: &PerformanceRecord) -> String {
    let timeline = &record.timeline;
    let charts = [
        by_rank(&record.ranks, &record.slow_ranks),
        split_over_time(timeline),
        gpus_over_time(timeline),
    ];
    let parts = PART_CLASSES
        .iter()
        .zip(PART_NAMES)
        .map(|(class, name)| format!("<span><i class={class}></i>{name}</span>"));
    match String::from_iter(charts.into_iter().flatten()) {
        charts if charts.is_empty() => charts,
        charts => format!(
            "<h2>speed</h2><div class='charts wide'>{charts}</div><p class=legend>{}\
             <span><i class=Restart></i>restart</span><span><i class=Requeue></i>requeue or new run</span></p>",
            String::from_iter(parts)
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_rank_among_512_has_its_bar_and_its_label() {
        let split = |rank| StepSplit {
            steps: 1,
            work: if rank == 301 { 3.0 } else { 1.0 },
            ..StepSplit::default()
        };
        let ranks = RankGroup::fold(&Vec::from_iter((0..512).map(|rank| (rank, split(rank)))));
        let page = charts(&PerformanceRecord {
            ranks,
            slow_ranks: vec![301],
            ..PerformanceRecord::default()
        });
        assert_eq!(page.matches("<g>").count(), 128);
        assert!(
            page.contains("rank 301, the slowest of 300 to 303\n3.0s own work")
                && page.contains(">301</text>")
        );
    }
}
