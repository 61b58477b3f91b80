//! `[optimizer]` and `[schedule]`, under PyTorch's names.

use ddpl_shared::config::{Field, Section};
use ddpl_shared::error::Result;
use serde::{Deserialize, Serialize};

use super::fields::{
    MAX_COUNT, count, either, exactly, fraction, kind, list, non_negative, positive,
};
use super::train::Length;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Optimizer {
    Sgd { lr: f64, momentum: f64, nesterov: bool, weight_decay: f64 },
    AdamW { lr: f64, betas: [f64; 2], eps: f64, weight_decay: f64 },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    #[serde(flatten)]
    pub decay: Decay,
    pub warmup_steps: Option<u64>,
    pub warmup_epochs: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Decay {
    #[default]
    Constant,
    /// Both are in epochs.
    Step {
        step_size: Option<u64>,
        milestones: Vec<u64>,
        gamma: f64,
    },
    Cosine {
        eta_min: f64,
    },
    OneCycle {
        pct_start: f64,
        div_factor: f64,
        final_div_factor: f64,
    },
}

impl Schedule {
    pub fn warmup(&self) -> Length {
        self.warmup_epochs.map_or(Length::Steps(self.warmup_steps.unwrap_or(0)), Length::Epochs)
    }
}

pub fn read_optimizer(table: &Section) -> Result<Optimizer> {
    let types: [(_, &[_]); 2] = [
        ("sgd", &["lr", "momentum", "nesterov", "weight_decay"]),
        ("adamw", &["lr", "betas", "eps", "weight_decay"]),
    ];
    let chosen = kind(table, "type", &types)?;
    let lr = table.or("lr", 1e-3, non_negative)?;
    if chosen == "adamw" {
        return Ok(Optimizer::AdamW {
            lr,
            betas: table.or("betas", [0.9, 0.999], |betas| {
                exactly(betas, "a list of two numbers", fraction)
            })?,
            eps: table.or("eps", 1e-8, positive)?,
            weight_decay: table.or("weight_decay", 1e-2, non_negative)?,
        });
    }
    let momentum = table.or("momentum", 0.0, non_negative)?;
    let nesterov = table.or("nesterov", false, Field::boolean)?;
    if nesterov && momentum == 0.0 {
        return Err(table.need("nesterov")?.error("needs a momentum").help("add momentum = 0.9"));
    }
    Ok(Optimizer::Sgd {
        lr,
        momentum,
        nesterov,
        weight_decay: table.or("weight_decay", 0.0, non_negative)?,
    })
}

pub fn read_schedule(table: &Section) -> Result<Schedule> {
    const WARMUP: [&str; 2] = ["warmup_steps", "warmup_epochs"];
    let with_warmup = |keys: &[&'static str]| [keys, &WARMUP].concat();
    let types: [(_, &[_]); 4] = [
        ("constant", &WARMUP),
        ("step", &with_warmup(&["step_size", "milestones", "gamma"])),
        ("cosine", &with_warmup(&["eta_min"])),
        ("onecycle", &with_warmup(&["pct_start", "div_factor", "final_div_factor"])),
    ];
    let is_plain = table.get("type").is_none() && table.allow(&WARMUP).is_ok();
    let epochs = |field: Field| Ok(count(MAX_COUNT)(field)? as u64);
    let decay = match if is_plain { "constant" } else { kind(table, "type", &types)? } {
        "constant" => Decay::Constant,
        "step" => {
            let [step_size, milestones] = either(table, ["step_size", "milestones"])?;
            if step_size.is_none() && milestones.is_none() {
                return Err(table
                    .error("a step schedule needs `step_size` or `milestones`")
                    .help("both count epochs: step_size = 30, or milestones = [100, 150]"));
            }
            Decay::Step {
                step_size: step_size.map(epochs).transpose()?,
                milestones: milestones.map_or(Ok(Vec::new()), |all| list(&all, epochs))?,
                gamma: table.or("gamma", 0.1, positive)?,
            }
        }
        "cosine" => Decay::Cosine { eta_min: table.or("eta_min", 0.0, non_negative)? },
        _ => Decay::OneCycle {
            pct_start: table.or("pct_start", 0.3, fraction)?,
            div_factor: table.or("div_factor", 25.0, positive)?,
            final_div_factor: table.or("final_div_factor", 1e4, positive)?,
        },
    };
    let [warmup_steps, warmup_epochs] = either(table, WARMUP)?.map(|field| {
        let length = field.map(|field| field.whole(0..=MAX_COUNT)).transpose()?;
        Ok(length.filter(|&length| length > 0).map(|length| length as u64))
    });
    Ok(Schedule { decay, warmup_steps: warmup_steps?, warmup_epochs: warmup_epochs? })
}
