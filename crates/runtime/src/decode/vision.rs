//! A model's image encoder: how many tokens a picture may take, the tokens that stand for a tile, and the encoding
//! of tiles, with an LRU cache of their embeddings.
//!
//! `#[inline(never)]` puts a function in the engine's second wasm file: see scripts/lib/media-code.js.

use std::{
    collections::VecDeque,
    rc::Rc,
    task::{Poll, Waker},
};

use minnow_engine::{
    Error, Token,
    scheduler::{MediaSpan, Scheduler, is_media_token, media_tokens},
    vision::{Encoder, Picture, Piece, Preprocessing, ProjectorType, Tile},
};

use super::active_request::ActiveRequest;
use crate::{RequestId, max_image_tokens};

/// The prefix cache spares a picture only after the same text. This spares it after any: about 100 of SmolVLM's
/// tiles, or 6 of Gemma 3's.
const CACHE_BYTES: usize = 16 << 20;

/// By default, a picture takes at most a quarter of the context.
const CONTEXT_DIVISOR: usize = 4;

type Digest = [u8; 32];

/// The tiles of a request's prompt.
#[derive(Default)]
pub struct PromptTiles {
    pub spans: Vec<MediaSpan>,
    /// For each span, an index into `tiles`. A picture may be shown twice.
    indices: Vec<usize>,
    tiles: Vec<Tile>,
    /// Whether to use the cache of embeddings.
    is_cached: bool,
}

/// The span whose tile is being encoded.
struct Job {
    id: RequestId,
    span: usize,
    cache_key: Option<Digest>,
}

pub struct Vision {
    encoder: Encoder,
    /// A hash of the projector's weights.
    fingerprint: u64,
    is_on_gpu: bool,
    job: Option<Job>,
    /// Most recently used first.
    cache: VecDeque<(Digest, Rc<[f32]>)>,
    pub encoded_tiles: usize,
}

impl Vision {
    pub fn new(encoder: Encoder, fingerprint: u64, is_on_gpu: bool) -> Self {
        Self { encoder, fingerprint, is_on_gpu, job: None, cache: VecDeque::new(), encoded_tiles: 0 }
    }

    #[inline(never)]
    pub fn preprocessing(&self, image_tokens: Option<usize>, context_length: usize) -> Preprocessing {
        let spec = self.encoder.spec();
        let default = match (self.is_on_gpu, spec.kind) {
            (false, _) => spec.max_tile_tokens(256),
            // Two by two tiles, and the whole picture.
            (true, ProjectorType::Idefics3) => 5 * spec.max_tile_tokens(0),
            // Its processor's default. It enlarges every picture to fill the limit.
            (true, ProjectorType::Gemma4) => 280,
            (true, _) => 1024,
        };
        let wanted = image_tokens.unwrap_or(default.min(context_length / CONTEXT_DIVISOR));
        spec.preprocessing(wanted.min(max_image_tokens(context_length)).max(1))
    }

    /// They depend on the projector too, so that a saved KV cache is not used with another.
    pub fn tokens(&self, tile: &Tile) -> impl Iterator<Item = Token> {
        let salt = self.fingerprint as Token >> 1;
        media_tokens(&tile.digest, self.encoder.spec().span(0, tile).len()).map(move |token| token ^ salt)
    }

    /// Finds the tiles of `pictures` in a prompt. Those of turns that were dropped are not there.
    #[inline(never)]
    pub fn locate(&self, prompt: &[Token], pictures: Vec<Picture>, is_cached: bool) -> PromptTiles {
        let mut found = PromptTiles { is_cached, ..PromptTiles::default() };
        for piece in pictures.into_iter().flat_map(|picture| picture.pieces) {
            if let Piece::Tile(tile) = piece {
                found.tiles.push(tile);
            }
        }
        let mut start = 0;
        while let Some(&first) = prompt.get(start) {
            let is_here = |tile: &Tile| self.tokens(tile).zip(&prompt[start..]).all(|(a, &b)| a == b);
            match is_media_token(first).then(|| found.tiles.iter().position(is_here)).flatten() {
                Some(index) => {
                    let span = self.encoder.spec().span(start, &found.tiles[index]);
                    found.spans.push(span);
                    found.indices.push(index);
                    start += span.len().max(1);
                }
                None => start += 1,
            }
        }
        found
    }

    pub fn is_encoding(&self) -> bool {
        self.job.is_some()
    }

    /// Abandons a request's tile, if it is being encoded.
    pub fn forget(&mut self, id: RequestId) {
        self.job.take_if(|job| job.id == id);
    }

    /// Gives the scheduler the embeddings that it wants and the cache has, and does a short piece of work on the
    /// first that it has not. A failure names its request.
    #[inline(never)]
    pub fn step(
        &mut self,
        scheduler: &mut Scheduler,
        requests: &[ActiveRequest],
        waker: &Waker,
    ) -> Result<(), (RequestId, Error)> {
        while self.job.is_none()
            && let Some((id, span)) = scheduler.wanted_span()
            && let Some(ActiveRequest { tiles, .. }) = requests.iter().find(|request| request.id == id)
        {
            let tile = &tiles.tiles[tiles.indices[span]];
            let cache_key = tiles.is_cached.then_some(tile.digest);
            let hit = self.cache.iter().position(|entry| Some(entry.0) == cache_key);
            if let Some(entry) = hit.and_then(|at| self.cache.remove(at)) {
                scheduler.provide_embeddings(id, span, Rc::clone(&entry.1));
                self.cache.push_front(entry);
            } else {
                self.encoder.start(tile).map_err(|error| (id, error))?;
                self.job = Some(Job { id, span, cache_key });
            }
        }
        let Some(Job { id, span, cache_key }) = self.job else { return Ok(()) };
        let Poll::Ready(outcome) = self.encoder.poll(waker) else { return Ok(()) };
        self.job = None;
        outcome.map_err(|error| (id, error))?;
        self.encoded_tiles += 1;
        let embeddings = self.encoder.take_embeddings();
        if let Some(key) = cache_key {
            self.remember(key, Rc::clone(&embeddings));
        }
        scheduler.provide_embeddings(id, span, embeddings);
        Ok(())
    }

    /// The newest is kept whatever its size.
    fn remember(&mut self, key: Digest, embeddings: Rc<[f32]>) {
        let mut bytes = size_of_val(&*embeddings);
        let fitting = self.cache.iter().take_while(|entry| {
            bytes += size_of_val(&*entry.1);
            bytes <= CACHE_BYTES
        });
        self.cache.truncate(fitting.count());
        self.cache.push_front((key, embeddings));
    }
}
