//! LoRA fine-tuning (Hu et al., 2021, arXiv:2106.09685) with AdamW. As in QLoRA (Dettmers et al., 2023,
//! arXiv:2305.14314), the adapter is f32 and the frozen base model may be quantized.
//!
//! The loss is cross-entropy, or with a teacher model the KL divergence from it (knowledge distillation).

mod checkpoint;
mod dataset;
pub mod lora;
pub mod optimizer;
pub mod trainer;

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use minnow_engine::{Result, ensure, format::TensorType, tokenizer::Tokenizer};
use minnow_native::{
    Progress,
    files::{AtomicFile, ensure_distinct, hex, write_atomically},
    system::keep_freed_memory,
};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub use self::checkpoint::checkpoint_path;
use self::{
    checkpoint::{Checkpoint, TrainingState},
    dataset::Dataset,
    lora::Lora,
    optimizer::{AdamW, l2_norm, lr_schedule},
    trainer::Trainer,
};
use crate::{
    common::{
        backward::{Network, Precision},
        corpus::{CorpusFormat, digest},
        linalg::Workers,
        model_file::SourceModel,
    },
    eval::ensure_same_vocabulary,
};

pub struct Training {
    pub data: PathBuf,
    /// None goes by the file's extension.
    pub data_format: Option<CorpusFormat>,
    pub teacher: Option<SourceModel>,
    pub rank: usize,
    pub alpha: f32,
    pub learning_rate: f32,
    pub weight_decay: f32,
    /// Gradients with a larger L2 norm are scaled down to this.
    pub max_grad_norm: f32,
    pub epochs: usize,
    /// Overrides `epochs`.
    pub steps: Option<usize>,
    /// The most tokens in a step, unless one example has more.
    pub batch_tokens: usize,
    pub context: usize,
    pub skips_long: bool,
    /// The fraction of the examples to hold out.
    pub validation: f64,
    pub seed: u64,
    /// The tensor type of the adapter's file.
    pub kind: TensorType,
    pub save_every: Duration,
    /// Whether to ignore a checkpoint.
    pub restarts: bool,
}

impl TrainingState {
    /// Records a step's loss, and returns false if training has diverged: if the moving average is far above the
    /// first loss. One hard batch does not count.
    fn observe(&mut self, loss: f32) -> bool {
        if self.optimizer.steps == 0 {
            self.first_loss = loss;
            self.recent_loss = loss;
        }
        self.recent_loss += 0.2 * (loss - self.recent_loss);
        self.recent_loss < self.first_loss + self.first_loss.clamp(1.0, 3.0) + 1.0
    }
}

impl Training {
    pub fn run(
        &self,
        base: &SourceModel,
        target: &Path,
        workers: &Workers,
        progress: Progress,
    ) -> Result<Value> {
        let models = || [base].into_iter().chain(&self.teacher);
        let path = checkpoint_path(target);
        let inputs = || models().flat_map(|model| &model.files.paths).chain([&self.data]);
        // Only checks that the output can be written. It is dropped, so that a kill leaves nothing behind but the
        // checkpoint.
        drop(AtomicFile::create_from(target, inputs())?);
        ensure_distinct(&path, inputs())?;
        for model in models() {
            Network::ensure_trainable(&model.spec).map_err(|error| error.within(model.files.name()))?;
        }
        if let Some(teacher) = &self.teacher {
            let [own, other] = [base, teacher].map(|model| Tokenizer::new(&model.header.metadata));
            ensure_same_vocabulary(&own?, &other?, "teacher")?;
            ensure!(
                base.spec.vocab_size == teacher.spec.vocab_size,
                InvalidArgument,
                "the teacher's head has another size"
            );
        }
        let mut notes = Vec::new();
        let mut lora = Lora::new(base, self.rank, self.alpha)?;
        let dataset = Dataset::read(self, base, &mut notes)?;
        let sources = Vec::from_iter(models().map(SourceModel::sha256));
        let data = digest(dataset.training.iter().map(|it| &it.tokens));
        let metadata = &mut lora.header.metadata;
        metadata.set("minnow.finetune.version", 1);
        metadata.set("minnow.finetune.source_sha256", &sources[0][..]);
        metadata.set("minnow.finetune.data_sha256", &data[..]);
        // The learning rate is left out, so that a run which diverged can resume with a lower one.
        let run = json!([sources, data, self.rank, self.alpha, self.seed, dataset.steps]);
        let checkpoint = Checkpoint { path, run: hex(&Sha256::digest(run.to_string())) };
        let params = lora.initial_params(self.seed);
        let saved = if self.restarts { None } else { checkpoint.load(params.len())? };

        keep_freed_memory();
        let load = |model, spec| Network::new(model, spec, Precision::Q8_0, workers);
        let teacher = self.teacher.as_ref().map(|teacher| load(teacher, teacher.spec.clone())).transpose()?;
        let mut trainer = Trainer { lora: &lora, student: load(base, lora.spec.clone())?, teacher, workers };
        let mut state = match saved {
            Some(state) => state,
            None => {
                let first_validation = validate(&mut trainer, &dataset, &params)?;
                TrainingState {
                    optimizer: AdamW::new(params),
                    first_loss: 0.0,
                    recent_loss: 0.0,
                    first_validation,
                }
            }
        };
        let resumed_at = state.optimizer.steps;
        let start = Instant::now();
        let tokens = self.train(&mut trainer, &dataset, (&mut state, &checkpoint), progress)?;
        let seconds = start.elapsed().as_secs_f64();
        let validation = validate(&mut trainer, &dataset, &state.optimizer.params)?;
        if validation > state.first_validation {
            notes.push(
                "The validation loss rose. Train for fewer steps, at a lower rate, or on more data.".into(),
            );
        }
        write_atomically(target, &lora.file(&state.optimizer.params, self.kind)?)?;
        drop(fs::remove_file(&checkpoint.path));
        Ok(json!({
            "steps": dataset.steps.len(),
            "resumedAt": resumed_at,
            "examples": dataset.training.len(),
            "validationExamples": dataset.validation.len(),
            "loss": { "first": state.first_loss, "last": state.recent_loss },
            "validationLoss": validation.map(|last| json!({ "first": state.first_validation, "last": last })),
            "tokensPerSecond": tokens as f64 / seconds,
            "notes": notes,
        }))
    }

    /// The training loop. Returns the number of tokens that it trained on.
    fn train(
        &self,
        trainer: &mut Trainer,
        dataset: &Dataset,
        (state, checkpoint): (&mut TrainingState, &Checkpoint),
        progress: Progress,
    ) -> Result<usize> {
        let mut gradient = vec![0.0; state.optimizer.params.len()];
        let mut tokens = 0;
        let start = Instant::now();
        let first = state.optimizer.steps;
        let mut saved = None::<(Instant, usize)>;
        for (step, indices) in dataset.steps.iter().enumerate().skip(first) {
            let examples: Vec<_> = indices.iter().map(|&at| &dataset.training[at]).collect();
            gradient.fill(0.0);
            let is_finite = state.optimizer.params.iter().all(|value| value.is_finite());
            let loss = if is_finite {
                trainer.lora.load(&state.optimizer.params, &mut trainer.student)?;
                trainer.loss(&examples, Some(&mut gradient))?
            } else {
                f32::NAN
            };
            // A checkpoint takes only parameters whose loss has been measured, and is not much worse than at the
            // start.
            let is_due = saved.is_none_or(|(at, _)| at.elapsed() >= self.save_every);
            let is_loss_finite = (loss + l2_norm(&gradient)).is_finite();
            if is_due
                && is_loss_finite
                && (step == 0 || loss.max(state.recent_loss) <= state.first_loss + 0.5)
            {
                checkpoint.save(state)?;
                saved = Some((Instant::now(), step));
            }
            ensure!(
                is_loss_finite && state.observe(loss),
                InvalidArgument,
                "the loss diverged at step {}, from {:.3} to {loss:.3}. {} keeps step {}; run again with a lower --learning-rate to go on from there",
                step + 1,
                state.first_loss,
                checkpoint.path.display(),
                saved.map_or(first, |(_, step)| step)
            );
            let learning_rate = self.learning_rate * lr_schedule(step, dataset.steps.len());
            state.optimizer.step(&gradient, learning_rate, self.weight_decay, self.max_grad_norm);
            tokens += examples.iter().map(|example| example.tokens.len()).sum::<usize>();
            let speed = tokens as f64 / start.elapsed().as_secs_f64();
            let label = format!("Training\tloss {:.4}, {speed:.0} tokens/s", state.recent_loss);
            progress(&label, (step + 1 - first) as u64, (dataset.steps.len() - first) as u64);
        }
        Ok(tokens)
    }
}

fn validate(trainer: &mut Trainer, dataset: &Dataset, params: &[f32]) -> Result<Option<f32>> {
    trainer.lora.load(params, &mut trainer.student)?;
    let examples: Vec<_> = dataset.validation.iter().collect();
    (!examples.is_empty()).then(|| trainer.loss(&examples, None)).transpose()
}
