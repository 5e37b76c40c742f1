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
    Result, Token,
    backend::{Backend, Capacity, GpuJob, SamplingSupport, ensure_slot_size},
    batch::Batch,
    ensure,
    kv_cache::CacheSlot,
    limits::MAX_CHAINED_BATCHES,
    plan::{Op, Plan},
    weights::WeightId,
};
use wgpu::{Buffer, BufferUsages, ErrorFilter};

use crate::{
    Device,
    inputs::{BatchInputs, BatchSize},
    kernels::Program,
    memory::{Allocator, Memory, Region, stride},
    readback::{PendingError, PendingReadback, with_error_scopes},
    self_test::compare_with_reference,
};

/// Uploads are staged in host memory until the next submission, so loading pauses after this many bytes.
const MAX_UNSUBMITTED_BYTES: usize = 64 << 20;

/// A mapped range's size is a multiple of this.
const WORD: u64 = 4;

/// What the bytes of a readback hold.
enum ReadbackKind {
    Nothing,
    Tokens,
    Logits,
    /// KV cache pages or recurrent states, of these sizes in bytes.
    CacheSlots(Vec<usize>),
}

type SelfTest = Pin<Box<dyn Future<Output = Result<()>>>>;

/// A plan, with its weights and KV cache, on a GPU.
pub struct Gpu {
    self_test: Option<SelfTest>,
    plan: Plan,
    pub(crate) device: Device,
    memory: Memory,
    inputs: BatchInputs,
    pub(crate) program: Program,
    /// The last batch's size: with all its rows, and with only those that need logits.
    pub(crate) batch_sizes: [BatchSize; 2],
    /// Oldest first.
    in_flight: VecDeque<(PendingReadback, ReadbackKind)>,
    /// A ring, with one buffer for each batch of a chain.
    token_readbacks: VecDeque<Buffer>,
    logits_readback: Buffer,
    tokens: Vec<Token>,
    logits: Vec<f32>,
    copies: Vec<Vec<u8>>,
    /// Errors from creating the buffers and pipelines. The next submission reports them.
    pending_errors: Vec<PendingError>,
    unsubmitted_bytes: usize,
    scratch: Vec<u8>,
    /// Declared last so that it is dropped last, since it destroys the buffers.
    _allocator: Allocator,
}

impl Gpu {
    /// Creates the back end for a job. The job's self-test, if it has one, runs during the first polls.
    pub fn start(device: &Device, GpuJob { plan, capacity, check, is_baseline }: GpuJob) -> Result<Self> {
        let features = if is_baseline { device.features.baseline() } else { device.features };
        let device = Device { features, ..device.clone() };
        let gpu = Self::new(&device, plan, capacity)?;
        Ok(Self {
            self_test: check.map(|plan| Box::pin(compare_with_reference(device, plan)) as SelfTest),
            ..gpu
        })
    }

    /// Allocates buffers and compiles shaders. WebGPU reports errors asynchronously, so running out of memory
    /// or a rejected shader shows in the first `poll`.
    pub fn new(device: &Device, plan: Plan, capacity: Capacity) -> Result<Self> {
        // A failed allocation invalidates everything that uses it, so it is reported first, as the cause.
        let kinds = [ErrorFilter::OutOfMemory, ErrorFilter::Internal, ErrorFilter::Validation];
        let (gpu, pending_errors) =
            with_error_scopes(device, &kinds, || Self::allocate(device, plan, capacity));
        Ok(Self { pending_errors, ..gpu? })
    }

    fn allocate(device: &Device, plan: Plan, capacity: Capacity) -> Result<Self> {
        let mut allocator = Allocator::new(device);
        let memory = Memory::new(&mut allocator, &plan, capacity)?;
        let inputs = BatchInputs::new(&mut allocator, &plan, capacity)?;
        let program = Program::new(&plan, capacity, &mut allocator, &memory, &inputs)?;
        let mut readback =
            |source: &Buffer| allocator.buffer("readback", source.size(), BufferUsages::MAP_READ);
        Ok(Self {
            self_test: None,
            token_readbacks: (0..MAX_CHAINED_BATCHES).map(|_| readback(&program.sampled_tokens)).collect(),
            logits_readback: readback(&memory.buffers[plan.logits]),
            plan,
            device: device.clone(),
            memory,
            inputs,
            program,
            batch_sizes: Default::default(),
            in_flight: VecDeque::new(),
            tokens: Vec::new(),
            logits: Vec::new(),
            copies: Vec::new(),
            pending_errors: Vec::new(),
            unsubmitted_bytes: 0,
            scratch: Vec::new(),
            _allocator: allocator,
        })
    }

    /// Uploads the rows for each [`Op::Receive`], such as the residual stream from the CPU's layers.
    fn write_received_rows(&self, batch: &Batch) {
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
                self.device.handles.queue.write_buffer(&self.memory.buffers[out], 0, cast_slice(&padded));
            }
        }
    }

    /// Submits the dispatches for `self.batch_sizes`, and starts to read back their result.
    fn encode_and_submit(&mut self, batch: &Batch) -> (PendingReadback, ReadbackKind) {
        let mut encoder = self.device.handles.device.create_command_encoder(&Default::default());
        if !batch.rows.is_empty() {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for dispatch in &self.program.dispatches {
                dispatch.encode(&mut pass, &self.batch_sizes);
            }
        }
        let outputs = batch.rows.iter().enumerate().filter(|(_, row)| row.wants_logits);
        let count = outputs.clone().count() as u64;
        let (readback, bytes, kind) = if count == 0 || !batch.sampling_params.is_empty() {
            self.token_readbacks.rotate_left(1);
            let readback = &self.token_readbacks[0];
            let bytes = WORD * count.max(1);
            encoder.copy_buffer_to_buffer(&self.program.sampled_tokens, 0, readback, 0, bytes);
            (readback, bytes, if count == 0 { ReadbackKind::Nothing } else { ReadbackKind::Tokens })
        } else {
            let logits = &self.memory.buffers[self.plan.logits];
            let readback = &self.logits_readback;
            let row_bytes = WORD * stride(self.plan.vocab_size()) as u64;
            for (to, (from, _)) in (0..).zip(outputs) {
                let from = if self.program.drops_rows { to } else { from as u64 };
                encoder.copy_buffer_to_buffer(logits, from * row_bytes, readback, to * row_bytes, row_bytes);
            }
            (readback, count * row_bytes, ReadbackKind::Logits)
        };
        (PendingReadback::submit(&self.device, encoder.finish(), readback, bytes), kind)
    }
}

impl Backend for Gpu {
    fn load(&mut self, id: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        let weight = &self.plan.weights[id];
        self.unsubmitted_bytes += bytes.len();
        if weight.is_matrix {
            return self.memory.upload(&self.device, (id, weight), first_row, bytes, &mut self.scratch);
        }
        let mut values = vec![0.0; weight.columns];
        weight.decode_vector(bytes, &mut values)?;
        self.inputs.set_freq_factors(id, &values);
        let start = WORD * self.memory.vector_offset(id) as u64;
        self.device.handles.queue.write_buffer(&self.memory.vectors, start, cast_slice(&values));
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
        let (submitted, pending_errors) =
            with_error_scopes(&self.device.clone(), &[ErrorFilter::Validation], || {
                self.batch_sizes = self.inputs.write(&self.device.handles.queue, &batch)?;
                self.write_received_rows(&batch);
                Result::Ok(self.encode_and_submit(&batch))
            });
        let (mut pending, kind) = submitted?;
        pending.pending_errors = mem::take(&mut self.pending_errors);
        pending.pending_errors.extend(pending_errors);
        self.in_flight.push_back((pending, kind));
        self.unsubmitted_bytes = 0;
        Ok(())
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        if let Some(self_test) = &mut self.self_test {
            let outcome = ready!(self_test.as_mut().poll(&mut Context::from_waker(waker)));
            self.self_test = None;
            outcome?;
        }
        if self.in_flight.is_empty()
            && (!self.pending_errors.is_empty() || self.unsubmitted_bytes >= MAX_UNSUBMITTED_BYTES)
        {
            self.submit(Batch::default())?;
        }
        let Some((pending, kind)) = self.in_flight.front_mut() else { return Poll::Ready(Ok(())) };
        let result = ready!(pending.poll(&self.device, waker, |bytes| {
            self.tokens.clear();
            match kind {
                ReadbackKind::Nothing => {}
                ReadbackKind::Tokens => {
                    self.tokens.extend(bytes.as_chunks().0.iter().copied().map(Token::from_le_bytes))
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
        match (self.program.samples, self.plan.ops.first()) {
            (false, _) => SamplingSupport::Logits,
            (true, Some(Op::Embed { .. })) => SamplingSupport::Chained,
            (true, _) => SamplingSupport::Tokens,
        }
    }

    fn sampled_tokens(&self) -> &[Token] {
        &self.tokens
    }

    fn copy_out(&mut self, slots: &[CacheSlot]) -> Result<()> {
        self.in_flight.clear();
        let regions: Vec<_> = slots.iter().map(|&slot| self.memory.regions(&self.plan, slot)).collect();
        let sizes: Vec<usize> =
            regions.iter().map(|slot| slot.iter().map(|region| region.bytes).sum()).collect();
        let size = (sizes.iter().sum::<usize>() as u64).max(WORD);
        let (mut pending, pending_errors) =
            with_error_scopes(&self.device, &[ErrorFilter::OutOfMemory, ErrorFilter::Validation], || {
                let device = &self.device.handles.device;
                let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
                let descriptor = wgpu::BufferDescriptor {
                    label: Some("KV cache readback"),
                    size,
                    usage,
                    mapped_at_creation: false,
                };
                let readback = device.create_buffer(&descriptor);
                let mut end = 0;
                let mut encoder = device.create_command_encoder(&Default::default());
                for &Region { buffer, start, bytes } in regions.iter().flatten() {
                    encoder.copy_buffer_to_buffer(buffer, start, &readback, end, bytes as u64);
                    end += bytes as u64;
                }
                PendingReadback::submit(&self.device, encoder.finish(), &readback, size)
            });
        pending.pending_errors = pending_errors;
        self.in_flight.push_back((pending, ReadbackKind::CacheSlots(sizes)));
        Ok(())
    }

    fn copies(&mut self) -> Vec<Vec<u8>> {
        mem::take(&mut self.copies)
    }

    fn copy_in(&mut self, slot: CacheSlot, mut bytes: &[u8]) -> Result<()> {
        self.in_flight.clear();
        let regions = self.memory.regions(&self.plan, slot);
        ensure_slot_size(bytes.len() == regions.iter().map(|region| region.bytes).sum())?;
        self.unsubmitted_bytes += bytes.len();
        for region in regions {
            self.device.handles.queue.write_buffer(region.buffer, region.start, &bytes[..region.bytes]);
            bytes = &bytes[region.bytes..];
        }
        Ok(())
    }

    fn cache_bytes(&self) -> u64 {
        self.memory.cache_bytes()
    }
}
