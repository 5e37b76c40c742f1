//! Submits batches, and collects their results in order.

use std::{
    collections::VecDeque,
    mem,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytemuck::{cast_slice, cast_slice_mut};
use minnow_engine::{
    Result, Token,
    backend::{Backend, Batch, Capacity, GpuJob, MAX_CHAIN, Selection, ensure_whole_copy},
    ensure,
    pages::Slot,
    plan::{Op, Plan},
    weights::WeightId,
};
use wgpu::{Buffer, BufferUsages, ErrorFilter};

use crate::{
    Device,
    check::known_answer,
    kernels::Program,
    memory::{Allocator, Memory, Region, stride},
    receipt::{Caught, Receipt, catching},
    tables::{Extent, Tables},
};

/// Uploads wait in the host's memory until they are submitted, so loading pauses after this many bytes.
const UPLOAD_BYTES: usize = 64 << 20;

/// A mapped range's size is a multiple of this.
const WORD: u64 = 4;

enum Answer {
    Nothing,
    Tokens,
    Logits,
    /// Slots of these sizes.
    Copies(Vec<usize>),
}

type Check = Pin<Box<dyn Future<Output = Result<()>>>>;

pub struct Gpu {
    check: Option<Check>,
    plan: Plan,
    pub(crate) device: Device,
    memory: Memory,
    tables: Tables,
    pub(crate) program: Program,
    /// Of the last batch.
    pub(crate) extents: [Extent; 2],
    /// Oldest first.
    flights: VecDeque<(Receipt, Answer)>,
    /// Used in turn, one for each batch of a chain.
    token_readbacks: VecDeque<Buffer>,
    logits_readback: Buffer,
    tokens: Vec<Token>,
    logits: Vec<f32>,
    copies: Vec<Vec<u8>>,
    /// From making the buffers and pipelines. The next submission reports them.
    caught: Vec<Caught>,
    unsubmitted_bytes: usize,
    scratch: Vec<u8>,
    /// Last, since it destroys the buffers.
    _allocator: Allocator,
}

impl Gpu {
    /// The job's check runs in the first polls.
    pub fn start(device: &Device, GpuJob { plan, capacity, check, is_baseline }: GpuJob) -> Result<Self> {
        let features = if is_baseline { device.features.baseline() } else { device.features };
        let device = Device { features, ..device.clone() };
        let gpu = Self::new(&device, plan, capacity)?;
        Ok(Self { check: check.map(|plan| Box::pin(known_answer(device, plan)) as Check), ..gpu })
    }

    /// Whether the device had the memory, and took the shaders, is known from the first `poll`.
    pub fn new(device: &Device, plan: Plan, capacity: Capacity) -> Result<Self> {
        // A failed allocation makes everything that uses it invalid, so it comes first.
        let kinds = [ErrorFilter::OutOfMemory, ErrorFilter::Internal, ErrorFilter::Validation];
        let (gpu, caught) = catching(device, &kinds, || Self::allocate(device, plan, capacity));
        Ok(Self { caught, ..gpu? })
    }

    fn allocate(device: &Device, plan: Plan, capacity: Capacity) -> Result<Self> {
        let mut allocator = Allocator::new(device);
        let memory = Memory::new(&mut allocator, &plan, capacity)?;
        let tables = Tables::new(&mut allocator, &plan, capacity)?;
        let program = Program::new(&plan, capacity, &mut allocator, &memory, &tables)?;
        let mut readback =
            |source: &Buffer| allocator.buffer("a readback", source.size(), BufferUsages::MAP_READ);
        Ok(Self {
            check: None,
            token_readbacks: (0..MAX_CHAIN).map(|_| readback(&program.chosen)).collect(),
            logits_readback: readback(&memory.buffers[plan.logits]),
            plan,
            device: device.clone(),
            memory,
            tables,
            program,
            extents: Default::default(),
            flights: VecDeque::new(),
            tokens: Vec::new(),
            logits: Vec::new(),
            copies: Vec::new(),
            caught: Vec::new(),
            unsubmitted_bytes: 0,
            scratch: Vec::new(),
            _allocator: allocator,
        })
    }

    fn write_inputs(&self, batch: &Batch) {
        for op in &self.plan.ops {
            if let Op::Receive { index, out } = *op
                && let Some(input) = batch.inputs.get(index)
            {
                let (width, mut padded) = (self.plan.buffers[out], Vec::new());
                for row in input.chunks(width) {
                    padded.extend_from_slice(row);
                    padded.resize(padded.len() + stride(width) - width, 0.0);
                }
                self.device.handles.queue.write_buffer(&self.memory.buffers[out], 0, cast_slice(&padded));
            }
        }
    }

    /// Runs the dispatches for `self.extents`, and asks for their answer.
    fn launch(&mut self, batch: &Batch) -> (Receipt, Answer) {
        let mut encoder = self.device.handles.device.create_command_encoder(&Default::default());
        if !batch.rows.is_empty() {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for dispatch in &self.program.dispatches {
                dispatch.encode(&mut pass, &self.extents);
            }
        }
        let outputs = batch.rows.iter().enumerate().filter(|(_, row)| row.wants_logits);
        let count = outputs.clone().count() as u64;
        let (readback, bytes, answer) = if count == 0 || !batch.choices.is_empty() {
            self.token_readbacks.rotate_left(1);
            let (readback, bytes) = (&self.token_readbacks[0], WORD * count.max(1));
            encoder.copy_buffer_to_buffer(&self.program.chosen, 0, readback, 0, bytes);
            (readback, bytes, if count == 0 { Answer::Nothing } else { Answer::Tokens })
        } else {
            let (logits, readback) = (&self.memory.buffers[self.plan.logits], &self.logits_readback);
            let row_bytes = WORD * stride(self.plan.vocabulary()) as u64;
            for (to, (from, _)) in (0..).zip(outputs) {
                let from = if self.program.drops_rows { to } else { from as u64 };
                encoder.copy_buffer_to_buffer(logits, from * row_bytes, readback, to * row_bytes, row_bytes);
            }
            (readback, count * row_bytes, Answer::Logits)
        };
        (Receipt::submit(&self.device, encoder.finish(), readback, bytes), answer)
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
        self.tables.learn(id, &values);
        let start = WORD * self.memory.vector_start(id) as u64;
        self.device.handles.queue.write_buffer(&self.memory.vectors, start, cast_slice(&values));
        Ok(())
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        if !batch.is_chained {
            self.flights.clear();
        }
        let needed = match (batch.is_chained, batch.choices.is_empty()) {
            (true, _) => Selection::Chains,
            (false, false) => Selection::Tokens,
            (false, true) => Selection::Logits,
        };
        ensure!(
            needed <= self.selection() && self.flights.len() < MAX_CHAIN,
            Internal,
            "the GPU cannot take this batch"
        );
        let (launched, caught) = catching(&self.device.clone(), &[ErrorFilter::Validation], || {
            self.extents = self.tables.write(&self.device.handles.queue, &batch)?;
            self.write_inputs(&batch);
            Result::Ok(self.launch(&batch))
        });
        let (mut receipt, answer) = launched?;
        receipt.caught = mem::take(&mut self.caught);
        receipt.caught.extend(caught);
        self.flights.push_back((receipt, answer));
        self.unsubmitted_bytes = 0;
        Ok(())
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        if let Some(check) = &mut self.check {
            let outcome = ready!(check.as_mut().poll(&mut Context::from_waker(waker)));
            self.check = None;
            outcome?;
        }
        if self.flights.is_empty() && (!self.caught.is_empty() || self.unsubmitted_bytes >= UPLOAD_BYTES) {
            self.submit(Batch::default())?;
        }
        let Some((receipt, answer)) = self.flights.front_mut() else { return Poll::Ready(Ok(())) };
        let result = ready!(receipt.poll(&self.device, waker, |bytes| {
            self.tokens.clear();
            match answer {
                Answer::Nothing => {}
                Answer::Tokens => {
                    self.tokens.extend(bytes.as_chunks().0.iter().copied().map(Token::from_le_bytes))
                }
                Answer::Copies(sizes) => {
                    let mut rest = bytes;
                    self.copies =
                        sizes.iter().map(|&size| rest.split_off(..size).unwrap_or(&[]).to_vec()).collect();
                }
                Answer::Logits => {
                    self.logits.resize(bytes.len() / 4, 0.0);
                    cast_slice_mut(&mut self.logits).copy_from_slice(bytes);
                }
            }
        }));
        self.flights.pop_front();
        Poll::Ready(result)
    }

    fn logits(&mut self, output: usize) -> &mut [f32] {
        let width = self.plan.vocabulary();
        &mut self.logits[output * stride(width)..][..width]
    }

    fn selection(&self) -> Selection {
        match (self.program.chooses, self.plan.ops.first()) {
            (false, _) => Selection::Logits,
            (true, Some(Op::Embed { .. })) => Selection::Chains,
            (true, _) => Selection::Tokens,
        }
    }

    fn chosen(&self) -> &[Token] {
        &self.tokens
    }

    fn copy_out(&mut self, slots: &[Slot]) -> Result<()> {
        self.flights.clear();
        let regions: Vec<_> = slots.iter().map(|&slot| self.memory.regions(&self.plan, slot)).collect();
        let sizes: Vec<usize> =
            regions.iter().map(|slot| slot.iter().map(|region| region.bytes).sum()).collect();
        let size = (sizes.iter().sum::<usize>() as u64).max(WORD);
        let (mut receipt, caught) =
            catching(&self.device, &[ErrorFilter::OutOfMemory, ErrorFilter::Validation], || {
                let (device, usage) =
                    (&self.device.handles.device, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
                let descriptor =
                    wgpu::BufferDescriptor { label: Some("a copy"), size, usage, mapped_at_creation: false };
                let (readback, mut end) = (device.create_buffer(&descriptor), 0);
                let mut encoder = device.create_command_encoder(&Default::default());
                for &Region { buffer, start, bytes } in regions.iter().flatten() {
                    encoder.copy_buffer_to_buffer(buffer, start, &readback, end, bytes as u64);
                    end += bytes as u64;
                }
                Receipt::submit(&self.device, encoder.finish(), &readback, size)
            });
        receipt.caught = caught;
        self.flights.push_back((receipt, Answer::Copies(sizes)));
        Ok(())
    }

    fn copies(&mut self) -> Vec<Vec<u8>> {
        mem::take(&mut self.copies)
    }

    fn copy_in(&mut self, slot: Slot, mut bytes: &[u8]) -> Result<()> {
        self.flights.clear();
        let regions = self.memory.regions(&self.plan, slot);
        ensure_whole_copy(bytes.len() == regions.iter().map(|region| region.bytes).sum())?;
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
