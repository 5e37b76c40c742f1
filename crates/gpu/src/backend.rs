//! The [`Backend`] implementation: uploads weights, submits batches, and collects their results in order.
//!
//! Decode steps can be chained: a batch reads its tokens from those that the previous one sampled on the GPU,
//! so several batches may be in flight at once.

use std::{
    collections::VecDeque,
    mem,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytemuck::{cast_slice, cast_slice_mut};
use minnow_engine::{
    Error, Result, Token,
    backend::{Backend, Capacity, GpuJob, NO_MEMORY_TO_GROW, SamplingSupport, ensure_slot_size},
    batch::Batch,
    ensure, error,
    kv_cache::{CacheSlot, KvCacheSize},
    limits::MAX_CHAINED_BATCHES,
    plan::{Op, Plan},
    sampling::Sample,
    weights::{WeightId, ensure_finite},
};
use wgpu::{CommandEncoder, ErrorFilter};

use crate::{
    Device,
    buffers::{Buffers, OwnedBuffer},
    kernels::{DETAILS_BYTES, Program, read_details},
    layout::{Layout, PANEL_ROWS},
    memory::{MatrixSlice, Region, stride},
    readback::{ALL_ERRORS, PendingError, PendingReadback, poll_errors, with_error_scopes},
    runner::Runner,
    self_test::self_test,
};

/// Uploads are staged in host memory until the next submission, so loading pauses after this many bytes.
const MAX_UNSUBMITTED_BYTES: usize = 64 << 20;

/// A submission costs the host more than the GPU takes for fewer multiply-adds than this.
const MIN_SUBMISSION_WORK: f64 = (1 << 24) as f64;

/// A mapped range's size is a multiple of this.
const WORD: u64 = 4;

/// What the bytes of a readback hold.
enum ReadbackKind {
    Nothing,
    Tokens,
    /// Tokens, and then the details of each, which wants this many of the most likely tokens.
    Details(Vec<usize>),
    Logits,
    /// KV cache pages or recurrent states, of these sizes in bytes.
    CacheSlots(Vec<usize>),
}

type SelfTest = Pin<Box<dyn Future<Output = Result<()>>>>;

/// A plan, with its weights and KV cache, on a GPU.
pub struct Gpu {
    self_test: Option<SelfTest>,
    plan: Plan,
    pub(crate) runner: Runner,
    /// Oldest first.
    in_flight: VecDeque<(PendingReadback, ReadbackKind)>,
    /// How many batches came before the last one in its chain.
    chain_index: usize,
    /// The rows of the logits buffer that hold the last batch's outputs.
    output_rows: Vec<u64>,
    /// A ring, with one buffer for each batch of a chain.
    sample_readbacks: VecDeque<OwnedBuffer>,
    logits_readback: OwnedBuffer,
    samples: Vec<Sample>,
    logits: Vec<f32>,
    copies: Vec<Vec<u8>>,
    /// Errors from creating buffers. They outlive a batch that is abandoned.
    allocation_errors: Vec<PendingError>,
    unsubmitted_bytes: usize,
    scratch: Vec<u8>,
}

impl Gpu {
    /// Creates the back end for a job. During the first polls, its shaders are compiled and its self-test runs.
    pub fn start(device: &Device, GpuJob { plan, capacity, check, is_baseline }: GpuJob) -> Result<Self> {
        let mut device = device.clone();
        if is_baseline {
            device.features = device.features.baseline();
        }
        let gpu = Self::new(&device, plan, capacity)?;
        let Some(miniature) = check else { return Ok(gpu) };
        device.start_compiling(gpu.runner.program.kernels());
        let problems = gpu.runner.program.problems.iter().map(|(problem, _)| *problem).collect();
        Ok(Self { self_test: Some(Box::pin(self_test(device, problems, miniature))), ..gpu })
    }

    /// Allocates buffers. WebGPU reports errors asynchronously, so running out of memory shows in the first
    /// `poll`. Each shader is compiled when a batch first needs it.
    pub fn new(device: &Device, plan: Plan, capacity: Capacity) -> Result<Self> {
        let program = Program::new(&plan, capacity, &device.target())?;
        Ok(Self::with_program(device, plan, program))
    }

    pub(crate) fn with_program(device: &Device, plan: Plan, program: Program) -> Self {
        let bytes_of = |buffer| program.allocator.bytes(buffer);
        let sample_bytes = bytes_of(program.sampled_tokens) + program.sample_details.map_or(0, bytes_of);
        let logits_bytes = bytes_of(program.memory.buffers[plan.logits]);
        let ring = if program.sample_details.is_some() { MAX_CHAINED_BATCHES } else { 1 };
        let (gpu, allocation_errors) = with_error_scopes(&device.handles.device, &ALL_ERRORS, || Self {
            self_test: None,
            plan,
            runner: Runner::new(device, program, Buffers::default()),
            in_flight: VecDeque::new(),
            chain_index: 0,
            output_rows: Vec::new(),
            sample_readbacks: (0..ring).map(|_| OwnedBuffer::for_readback(device, sample_bytes)).collect(),
            logits_readback: OwnedBuffer::for_readback(device, logits_bytes),
            samples: Vec::new(),
            logits: Vec::new(),
            copies: Vec::new(),
            allocation_errors: Vec::new(),
            unsubmitted_bytes: 0,
            scratch: Vec::new(),
        });
        Self { allocation_errors, ..gpu }
    }

    pub fn device(&self) -> &Device {
        &self.runner.device
    }

    fn encoder(&self) -> CommandEncoder {
        self.device().handles.device.create_command_encoder(&Default::default())
    }

    /// Replaces the buffers that have grown. If that fails, their contents are gone, as on a lost device.
    fn grow(&mut self) {
        let device = self.device().handles.device.clone();
        let ((), errors) =
            with_error_scopes(&device, &[ErrorFilter::OutOfMemory], || self.runner.update_buffers());
        let lose = |_: Error| error!(DeviceLost, "{NO_MEMORY_TO_GROW}");
        let errors = errors.into_iter().map(|error| Box::pin(async move { error.await.map_err(lose) }) as _);
        self.allocation_errors.extend(errors);
    }

    /// Runs `work`, which submits, and queues its readback. An error in it is reported with that.
    fn enqueue(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<(PendingReadback, ReadbackKind)>,
    ) -> Result<()> {
        let device = self.device().handles.device.clone();
        let (submitted, pending_errors) =
            with_error_scopes(&device, &[ErrorFilter::OutOfMemory, ErrorFilter::Validation], || work(self));
        let (mut pending, kind) = submitted?;
        pending.pending_errors = pending_errors;
        self.in_flight.push_back((pending, kind));
        self.unsubmitted_bytes = 0;
        Ok(())
    }

    fn load_matrix(&mut self, id: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        let weight = &self.plan.weights[id];
        let layout = Layout::of(weight);
        ensure_finite(layout.pack(bytes, weight.row_bytes(), &mut self.scratch))?;
        let Runner { device, program, buffers, .. } = &self.runner;
        let end = first_row + bytes.len() / weight.row_bytes();
        let offset = |rows: usize| rows.div_ceil(PANEL_ROWS) * layout.panel_bytes;
        for MatrixSlice { rows, buffer, first_panel } in &program.memory.weights[id] {
            let shared = rows.start.max(first_row)..rows.end.min(end);
            if !shared.is_empty() {
                let panels = &self.scratch[offset(shared.start - first_row)..offset(shared.end - first_row)];
                let start = first_panel * layout.panel_bytes + offset(shared.start - rows.start);
                device.handles.queue.write_buffer(&buffers[*buffer], start as u64, panels);
            }
        }
        Ok(())
    }

    /// Uploads the rows for each [`Op::Receive`], such as the residual stream from the CPU's layers.
    fn write_received_rows(&self, batch: &Batch) {
        let Runner { device, program, buffers, .. } = &self.runner;
        for op in &self.plan.ops {
            if let Op::Receive { index, out } = *op
                && let Some(input) = batch.inputs.get(index)
            {
                let width = self.plan.buffers[out];
                let mut padded = Vec::new();
                for row in input.chunks(width) {
                    padded.extend_from_slice(row);
                    padded.resize(padded.len() + stride(width) - width, 0.0);
                }
                device.handles.queue.write_buffer(
                    &buffers[program.memory.buffers[out]],
                    0,
                    cast_slice(&padded),
                );
            }
        }
    }

    /// Encodes the last batch's dispatches, and submits them a few at a time, so that no submission takes long.
    /// Returns the encoder that has the last of them.
    fn encode_pass(&mut self) -> Result<CommandEncoder> {
        let steps = self.runner.steps();
        let device = self.device().clone();
        let mut encoder = self.encoder();
        let mut first = 0;
        let mut ms = 0.0;
        let mut total_work = 0.0;
        for (at, &(index, _)) in steps.iter().enumerate() {
            let dispatch = &self.runner.program.dispatches[index];
            let work = dispatch.multiply_adds(&self.runner.batch_sizes);
            let is_prefill = dispatch.kernel.problem.is_some_and(|problem| problem.is_prefill());
            let dispatch_ms = work / device.handles.rates.get()[usize::from(is_prefill)];
            if ms + dispatch_ms > device.submission_ms && total_work >= MIN_SUBMISSION_WORK {
                self.runner.encode(&mut encoder, &steps[first..at], None)?;
                device.handles.queue.submit([mem::replace(&mut encoder, self.encoder()).finish()]);
                first = at;
                ms = 0.0;
                total_work = 0.0;
            }
            ms += dispatch_ms;
            total_work += work;
        }
        if !steps.is_empty() {
            self.runner.encode(&mut encoder, &steps[first..], None)?;
        }
        Ok(encoder)
    }

    /// Submits `encoder`, and starts to read back the last batch's logits.
    fn read_logits(&mut self, mut encoder: CommandEncoder) -> (PendingReadback, ReadbackKind) {
        let Runner { device, program, buffers, .. } = &self.runner;
        let logits = &buffers[program.memory.buffers[self.plan.logits]];
        let readback = &self.logits_readback.0;
        let row_bytes = WORD * stride(self.plan.vocab_size()) as u64;
        for (to, from) in (0..).zip(&self.output_rows) {
            encoder.copy_buffer_to_buffer(logits, from * row_bytes, readback, to * row_bytes, row_bytes);
        }
        let bytes = self.output_rows.len() as u64 * row_bytes;
        (PendingReadback::submit(device, encoder.finish(), readback, bytes), ReadbackKind::Logits)
    }

    /// Submits `encoder`, and starts to read back what a batch sampled. With no outputs, that only tells when
    /// the batch has finished.
    fn read_samples(
        &mut self,
        mut encoder: CommandEncoder,
        batch: &Batch,
    ) -> (PendingReadback, ReadbackKind) {
        let Runner { device, program, buffers, .. } = &self.runner;
        self.sample_readbacks.rotate_left(1);
        let readback = &self.sample_readbacks[0].0;
        let all_params = &batch.sampling_params;
        let mut bytes = WORD * all_params.len().max(1) as u64;
        encoder.copy_buffer_to_buffer(&buffers[program.sampled_tokens], 0, readback, 0, bytes);
        let wants_details =
            all_params.iter().any(|params| params.top_logprobs.is_some() || params.returns_top_k);
        let kind = match program.sample_details.filter(|_| wants_details) {
            Some(details) => {
                let details_bytes = (all_params.len() * DETAILS_BYTES) as u64;
                encoder.copy_buffer_to_buffer(&buffers[details], 0, readback, bytes, details_bytes);
                bytes += details_bytes;
                ReadbackKind::Details(
                    all_params.iter().map(|params| params.top_logprobs.unwrap_or(0)).collect(),
                )
            }
            None if all_params.is_empty() => ReadbackKind::Nothing,
            None => ReadbackKind::Tokens,
        };
        (PendingReadback::submit(device, encoder.finish(), readback, bytes), kind)
    }
}

impl Backend for Gpu {
    fn load(&mut self, id: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        let weight = &self.plan.weights[id];
        self.unsubmitted_bytes += bytes.len();
        if weight.is_matrix {
            return self.load_matrix(id, first_row, bytes);
        }
        let mut values = vec![0.0; weight.columns];
        weight.decode_vector(bytes, &mut values)?;
        let Runner { device, program, buffers, .. } = &mut self.runner;
        program.inputs.set_freq_factors(id, &values);
        let start = WORD * program.memory.vector_offset(id) as u64;
        device.handles.queue.write_buffer(&buffers[program.memory.vectors], start, cast_slice(&values));
        Ok(())
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        if !batch.is_chained {
            self.in_flight.clear();
        }
        let needed = match (batch.is_chained, batch.sampling_params.is_empty()) {
            (true, _) => SamplingSupport::Chained,
            (false, false) => SamplingSupport::Tokens,
            (false, true) => SamplingSupport::Logits,
        };
        ensure!(
            needed <= self.sampling_support() && self.in_flight.len() < MAX_CHAINED_BATCHES,
            Internal,
            "the GPU cannot take this batch"
        );
        self.chain_index = if batch.is_chained { self.chain_index + 1 } else { 0 };
        let encoded = self.runner.program.inputs.encode(&batch, self.chain_index)?;
        if self.runner.reserve(&batch, &encoded)? {
            self.grow();
        }
        let outputs = (0..).zip(&batch.rows).filter(|(_, row)| row.wants_logits).map(|(index, _)| index);
        self.output_rows = if self.runner.program.drops_rows {
            (0..outputs.count() as u64).collect()
        } else {
            outputs.collect()
        };
        self.enqueue(|gpu| {
            gpu.runner.write(&encoded);
            gpu.write_received_rows(&batch);
            let encoder = gpu.encode_pass()?;
            let wants_logits = batch.sampling_params.is_empty() && !gpu.output_rows.is_empty();
            Ok(if wants_logits { gpu.read_logits(encoder) } else { gpu.read_samples(encoder, &batch) })
        })
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        ready!(poll_errors(&mut self.allocation_errors, waker))?;
        if let Some(self_test) = &mut self.self_test {
            let Runner { device, program, .. } = &self.runner;
            ready!(device.poll_compiled(program.kernels(), waker))?;
            let outcome = ready!(self_test.as_mut().poll(&mut Context::from_waker(waker)));
            self.self_test = None;
            outcome?;
            self.enqueue(|gpu| {
                gpu.runner.bind_all()?;
                Ok(gpu.read_samples(gpu.encoder(), &Batch::default()))
            })?;
        }
        if self.in_flight.is_empty() && self.unsubmitted_bytes >= MAX_UNSUBMITTED_BYTES {
            self.submit(Batch::default())?;
        }
        let Some((pending, kind)) = self.in_flight.front_mut() else { return Poll::Ready(Ok(())) };
        let result = ready!(pending.poll(&self.runner.device, waker, |bytes| {
            let tokens = bytes.as_chunks().0.iter().copied().map(Token::from_le_bytes);
            match kind {
                ReadbackKind::Nothing => self.samples.clear(),
                ReadbackKind::Tokens => self.samples = tokens.map(Sample::of).collect(),
                ReadbackKind::Details(counts) => {
                    let details = bytes[4 * counts.len()..].chunks(DETAILS_BYTES).zip(counts);
                    let read =
                        |(token, (bytes, count)): (_, (_, &mut usize))| read_details(token, bytes, *count);
                    self.samples = tokens.zip(details).map(read).collect();
                }
                ReadbackKind::CacheSlots(sizes) => {
                    let mut rest = bytes;
                    self.copies =
                        sizes.iter().map(|&size| rest.split_off(..size).unwrap_or(&[]).to_vec()).collect();
                }
                ReadbackKind::Logits => {
                    self.logits.resize(bytes.len() / 4, 0.0);
                    cast_slice_mut(&mut self.logits).copy_from_slice(bytes);
                }
            }
        }));
        self.in_flight.pop_front();
        Poll::Ready(result)
    }

    fn logits(&mut self, output: usize) -> &mut [f32] {
        let width = self.plan.vocab_size();
        &mut self.logits[output * stride(width)..][..width]
    }

    fn sampling_support(&self) -> SamplingSupport {
        match (self.runner.program.sample_details, self.plan.ops.first()) {
            (None, _) => SamplingSupport::Logits,
            (Some(_), Some(Op::Embed { .. })) => SamplingSupport::Chained,
            (Some(_), _) => SamplingSupport::Tokens,
        }
    }

    fn samples(&self) -> &[Sample] {
        &self.samples
    }

    fn fetch_logits(&mut self) -> Result<()> {
        ensure!(self.in_flight.is_empty(), Internal, "a later batch has overwritten the logits");
        self.enqueue(|gpu| Ok(gpu.read_logits(gpu.encoder())))
    }

    fn copy_out(&mut self, slots: &[CacheSlot]) -> Result<()> {
        self.in_flight.clear();
        let regions: Vec<_> = slots.iter().map(|&slot| self.runner.program.memory.regions(slot)).collect();
        let sizes: Vec<usize> =
            regions.iter().map(|slot| slot.iter().map(|region| region.bytes).sum()).collect();
        let size = (sizes.iter().sum::<usize>() as u64).max(WORD);
        self.enqueue(|gpu| {
            let descriptor = wgpu::BufferDescriptor {
                label: Some("KV cache readback"),
                size,
                usage: wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST,
                mapped_at_creation: false,
            };
            let readback = gpu.device().handles.device.create_buffer(&descriptor);
            let mut encoder = gpu.encoder();
            let mut end = 0;
            for &Region { buffer, start, bytes } in regions.iter().flatten() {
                encoder.copy_buffer_to_buffer(
                    &gpu.runner.buffers[buffer],
                    start,
                    &readback,
                    end,
                    bytes as u64,
                );
                end += bytes as u64;
            }
            let pending = PendingReadback::submit(gpu.device(), encoder.finish(), &readback, size);
            Ok((pending, ReadbackKind::CacheSlots(sizes)))
        })
    }

    fn copies(&mut self) -> Vec<Vec<u8>> {
        mem::take(&mut self.copies)
    }

    fn copy_in(&mut self, slot: CacheSlot, mut bytes: &[u8]) -> Result<()> {
        self.in_flight.clear();
        let Program { allocator, memory, .. } = &mut self.runner.program;
        let regions = memory.regions(slot);
        ensure_slot_size(bytes.len() == regions.iter().map(|region| region.bytes).sum())?;
        if memory.reserve_cache(allocator, KvCacheSize::holding(slot))? {
            self.grow();
        }
        self.unsubmitted_bytes += bytes.len();
        let Runner { device, buffers, .. } = &self.runner;
        for region in regions {
            device.handles.queue.write_buffer(&buffers[region.buffer], region.start, &bytes[..region.bytes]);
            bytes = &bytes[region.bytes..];
        }
        Ok(())
    }

    fn cache_bytes(&self) -> u64 {
        self.runner.program.memory.cache_bytes(&self.runner.program.allocator)
    }
}
