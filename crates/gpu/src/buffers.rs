//! GPU buffers. A program only describes the ones that it needs, so it can be built with no device, and a buffer
//! can be replaced by a larger one under the same name.

use std::{collections::BTreeMap, mem, ops::Index};

use minnow_engine::{Result, ensure};
use wgpu::BufferUsages;

use crate::Device;

/// No binding may be smaller than one element of its array.
const MIN_BYTES: u64 = 64;

/// Names a buffer of an [`Allocator`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Buffer(usize);

#[derive(Clone)]
struct Description {
    label: &'static str,
    bytes: u64,
    usage: BufferUsages,
    /// Of a constant. Any other buffer starts as zeros.
    contents: Vec<u32>,
}

/// The buffers that a program needs.
pub struct Allocator {
    descriptions: Vec<Description>,
    constants: BTreeMap<Vec<u32>, Buffer>,
    binding_bytes: u64,
}

impl Allocator {
    pub fn new(binding_bytes: u64) -> Self {
        Self { descriptions: Vec::new(), constants: BTreeMap::new(), binding_bytes }
    }

    pub fn buffer(&mut self, label: &'static str, bytes: u64, usage: BufferUsages) -> Buffer {
        let usage = usage | BufferUsages::COPY_DST;
        self.descriptions.push(Description {
            label,
            bytes: bytes.max(MIN_BYTES),
            usage,
            contents: Vec::new(),
        });
        Buffer(self.descriptions.len() - 1)
    }

    /// A uniform that never changes. Equal ones share a buffer.
    pub fn constant(&mut self, words: Vec<u32>) -> Buffer {
        if let Some(&buffer) = self.constants.get(&words) {
            return buffer;
        }
        let buffer =
            self.buffer("params", (4 * words.len() as u64).next_multiple_of(16), BufferUsages::UNIFORM);
        self.descriptions[buffer.0].contents.clone_from(&words);
        self.constants.insert(words, buffer);
        buffer
    }

    /// An empty storage buffer. `label` names its contents in errors, as a plural.
    pub fn empty(&mut self, label: &'static str) -> Buffer {
        self.buffer(label, 0, BufferUsages::STORAGE | BufferUsages::COPY_SRC)
    }

    /// A storage buffer of `count` items of `bytes` each.
    pub fn storage(&mut self, label: &'static str, count: usize, bytes: usize) -> Result<Buffer> {
        let buffer = self.empty(label);
        self.reserve(buffer, count, bytes).map(|()| buffer)
    }

    /// Fails unless the device could bind the buffer with this many items.
    pub fn ensure_could_hold(&self, buffer: Buffer, count: usize, bytes: usize) -> Result<()> {
        let bytes = count as u64 * bytes as u64;
        let limit = self.binding_bytes;
        ensure!(
            bytes <= limit,
            OutOfMemory,
            "the GPU binds at most {limit} bytes, and {} need {bytes}; use a smaller contextLength or maxConcurrent",
            self.descriptions[buffer.0].label
        );
        Ok(())
    }

    /// Makes a buffer hold at least `count` items of `bytes` each.
    pub fn reserve(&mut self, buffer: Buffer, count: usize, bytes: usize) -> Result<()> {
        self.ensure_could_hold(buffer, count, bytes)?;
        let size = &mut self.descriptions[buffer.0].bytes;
        *size = (count as u64 * bytes as u64).max(*size);
        Ok(())
    }

    pub fn bytes(&self, buffer: Buffer) -> u64 {
        self.descriptions[buffer.0].bytes
    }
}

/// A buffer that is destroyed when it is dropped. A browser would otherwise keep it until a garbage collection.
pub struct OwnedBuffer(pub wgpu::Buffer);

impl OwnedBuffer {
    pub fn new(device: &Device, label: &str, size: u64, usage: BufferUsages) -> Self {
        let descriptor =
            wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false };
        Self(device.handles.device.create_buffer(&descriptor))
    }

    /// A buffer that results are copied to, and that the host maps.
    pub fn for_readback(device: &Device, size: u64) -> Self {
        Self::new(device, "readback", size, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }
}

impl Drop for OwnedBuffer {
    fn drop(&mut self) {
        self.0.destroy();
    }
}

/// The buffers of an [`Allocator`], on a device.
#[derive(Default)]
pub struct Buffers(Vec<(Description, OwnedBuffer)>);

impl Buffers {
    /// Creates each buffer that is new, different or larger. One that grew keeps its contents.
    pub fn update(&mut self, device: &Device, allocator: &Allocator) {
        let mut encoder = device.handles.device.create_command_encoder(&Default::default());
        let mut outgrown = Vec::new();
        let mut existing = mem::take(&mut self.0).into_iter();
        for wanted in &allocator.descriptions {
            let previous = existing
                .next()
                .filter(|(old, _)| old.label == wanted.label && old.contents == wanted.contents);
            self.0.push(match previous {
                Some(previous) if previous.0.bytes >= wanted.bytes => previous,
                smaller => {
                    let buffer = OwnedBuffer::new(device, wanted.label, wanted.bytes, wanted.usage);
                    if !wanted.contents.is_empty() {
                        device.handles.queue.write_buffer(
                            &buffer.0,
                            0,
                            bytemuck::cast_slice(&wanted.contents),
                        );
                    }
                    if let Some((old, old_buffer)) = smaller {
                        encoder.copy_buffer_to_buffer(&old_buffer.0, 0, &buffer.0, 0, old.bytes);
                        outgrown.push(old_buffer);
                    }
                    (wanted.clone(), buffer)
                }
            });
        }
        // The queue keeps the old buffers for as long as work that uses them is running.
        if !outgrown.is_empty() {
            device.handles.queue.submit([encoder.finish()]);
        }
    }
}

impl Index<Buffer> for Buffers {
    type Output = wgpu::Buffer;

    fn index(&self, buffer: Buffer) -> &wgpu::Buffer {
        &self.0[buffer.0].1.0
    }
}
