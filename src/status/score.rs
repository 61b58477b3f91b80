//! Which metrics are scores. Only the name can tell, so one that leaves any doubt is no score.

use std::cmp::Ordering;

use ddpl_shared::run_dir::kept::BestScore;

/// These say where or when a value was measured, and not what it is.
const QUALIFIERS: &str = "train training val valid validation dev test eval epoch step batch \
                          avg mean total top top1 top5";
/// With one of these, the value is a setting or an earlier result, or has its sign turned.
const DOUBTS: &str = "best target weight lambda neg negative";
const COSTS: &str = "perplexity ppl nll mse rmse mae wer cer";
const MERITS: &str = "auc auroc f1 iou miou bleu psnr";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Score {
    Loss,
    Accuracy,
    OtherCost,
    OtherMerit,
}

impl Score {
    pub fn named(metric: &str) -> Option<Self> {
        let is_in = |list: &str, word: &str| list.split(' ').any(|listed| listed == word);
        let name = metric.to_lowercase();
        let mut words = Vec::from_iter(name.split(|c: char| !c.is_alphanumeric()));
        words.retain(|word| !word.chars().all(char::is_numeric) && !is_in(QUALIFIERS, word));
        match words[..] {
            _ if words.iter().any(|word| is_in(DOUBTS, word)) => None,
            [.., "loss"] => Some(Self::Loss),
            // An abbreviation counts only by itself: `grad_acc` is an accumulation.
            [.., "accuracy"] | ["acc" | "acc1" | "acc5"] => Some(Self::Accuracy),
            [word] if is_in(COSTS, word) => Some(Self::OtherCost),
            [word] if is_in(MERITS, word) => Some(Self::OtherMerit),
            _ => None,
        }
    }

    pub fn is_more_better(self) -> bool {
        matches!(self, Self::Accuracy | Self::OtherMerit)
    }
}

/// Runs with no `--keep-best` come first. The others follow by their score's name, the best first.
pub fn by_best(one: &Option<BestScore>, other: &Option<BestScore>) -> Ordering {
    let (Some(one), Some(other)) = (one, other) else { return one.is_some().cmp(&other.is_some()) };
    let [cost, others_cost] = [one, other].map(|best| best.rule.cost(best.value));
    one.rule.cmp(&other.rule).then(cost.total_cmp(&others_cost))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_score_only_if_it_leaves_no_doubt() {
        for (score, names) in [
            (Some(Score::Loss), "loss val_loss Loss/train train_loss_epoch lm_loss"),
            (Some(Score::Accuracy), "test/accuracy top1_acc val_acc acc@5 token_accuracy"),
            (Some(Score::OtherCost), "val_rmse eval/perplexity"),
            (Some(Score::OtherMerit), "val_f1 mIoU"),
            (None, "top_p top_k top5 loss_scale loss_weight grad_acc grad_acc_steps error_count"),
            (None, "f map epoch neg_log_loss target_accuracy best_loss_epoch glossary"),
        ] {
            for name in names.split(' ') {
                assert_eq!(Score::named(name), score, "{name}");
            }
        }
    }
}
