//! Tokenizers: byte-level BPE, SentencePiece's BPE and Unigram, WordPiece and RWKV's, built from the vocabulary
//! in a GGUF file.
//!
//! Encoding first splits the text at special tokens, and then runs the model's algorithm on what lies between
//! them.

mod bpe;
mod charsmap;
mod continuation;
mod end_tokens;
mod fim;
mod guard;
mod merge;
mod pretokenize;
mod rwkv;
mod scanners;
mod sentencepiece;
mod specials;
mod unicode;
mod unigram;
mod vocabulary;
mod whisper;
mod wordpiece;

use alloc::{string::String, vec::Vec};

pub use charsmap::CHARSMAP_KEY;
pub use continuation::PromptTail;
pub use fim::FimTokens;
pub use guard::TextGuard;
pub use pretokenize::PreTokenizer;
pub use specials::TRIM_KEYS;
pub use vocabulary::TokenKind;
pub use whisper::WhisperTokens;

use self::{
    bpe::Bpe,
    merge::{Merger, Merges},
    rwkv::Rwkv,
    sentencepiece::{MergeOrder, SentencePiece},
    specials::{Segment, Specials},
    unigram::Unigram,
    vocabulary::Vocabulary,
    wordpiece::WordPiece,
};
use crate::{
    Result, Token, bail,
    gguf::{Array, Metadata, Value, ValueType},
};

enum Algorithm {
    Bpe(Bpe),
    SentencePiece(SentencePiece),
    Unigram(Unigram),
    WordPiece(WordPiece),
    Rwkv(Rwkv),
}

pub struct Tokenizer {
    vocabulary: Vocabulary,
    algorithm: Algorithm,
    /// The bytes that each token stands for.
    pieces: Array,
    specials: Specials,
    end_tokens: Vec<Token>,
    /// Tokens that the file says are never to be sampled.
    pub suppressed_tokens: Vec<Token>,
    /// No token stands for more of a text than this, unless the tokenizer drops some of the text.
    pub longest_token_bytes: usize,
    pub bos: Option<Token>,
    pub eos: Option<Token>,
    /// Present if the model can fill in the middle.
    pub fim: Option<FimTokens>,
    /// Whether the model expects `bos` before a prompt.
    pub adds_bos: bool,
    /// Whether it expects `eos` after a document.
    adds_eos: bool,
    /// What goes between the texts of a pair, after the first one's `eos`. BERT has none, and XLM-R another
    /// `</s>`.
    separator: Option<Token>,
}

impl Tokenizer {
    pub fn new(metadata: &Metadata) -> Result<Self> {
        let Some(model) = metadata.string("tokenizer.ggml.model")? else {
            bail!(UnsupportedModel, "the file has no vocabulary, so it is not a language model");
        };
        let texts = metadata
            .require("tokenizer.ggml.tokens", |metadata, key| metadata.array(key, ValueType::String))?;
        let texts = match model {
            "rwkv" => Array::of_strings(texts.items().map(rwkv::unescape)),
            _ => texts.clone(),
        };
        let mut vocabulary = Vocabulary::new(metadata, texts)?;
        let id = |name| vocabulary.named(metadata, name);
        let default = |token: Token| Some(token).filter(|&token| (token as usize) < vocabulary.len());
        // The default ids apply only if the key is absent. A file that writes "none" has no such token.
        let is_absent = |key: &str| !metadata.0.contains_key(key);
        let mut bos = id("bos")?;
        let mut eos = id("eos")?;
        let unknown = id("unknown")?;
        let bos_setting = metadata.bool("tokenizer.ggml.add_bos_token")?;
        let mut adds_eos = metadata.bool("tokenizer.ggml.add_eos_token")?.unwrap_or(model == "t5");
        // GGUF itself misspells this key.
        let separator = id("seperator")?;
        let adds_separator = model != "bert" && metadata.bool("tokenizer.ggml.add_sep_token")? != Some(false);
        let (algorithm, adds_bos) = match model {
            "gpt2" | "tiktoken" => {
                let bpe = Bpe::new(metadata, &vocabulary, model == "tiktoken")?;
                let adds_bos = bos_setting.unwrap_or(bpe.pre_tokenizer.adds_bos);
                (Algorithm::Bpe(bpe), adds_bos)
            }
            "llama" => {
                bos = bos.or(default(1).filter(|_| is_absent("tokenizer.ggml.bos_token_id")));
                eos = eos.or(default(2).filter(|_| is_absent("tokenizer.ggml.eos_token_id")));
                let order = MergeOrder::by_scores(metadata, &vocabulary)?;
                let pieces = SentencePiece::new(metadata, &vocabulary, order, unknown.or(default(0)))?;
                (Algorithm::SentencePiece(pieces), bos_setting.unwrap_or(true))
            }
            "gemma4" => {
                let order = MergeOrder::Listed(Merges::new(metadata, &vocabulary)?);
                // The model needs BOS, though some files set `add_bos_token` to false. llama.cpp ignores that
                // key too.
                (Algorithm::SentencePiece(SentencePiece::new(metadata, &vocabulary, order, unknown)?), true)
            }
            "bert" => {
                bos = id("cls")?.or(bos).or(vocabulary.find(b"[CLS]"));
                eos = separator.or(eos).or(vocabulary.find(b"[SEP]"));
                adds_eos = true;
                let unknown = unknown.or(vocabulary.find(b"[UNK]"));
                (Algorithm::WordPiece(WordPiece::new(metadata, &vocabulary, unknown)?), true)
            }
            "t5" => {
                eos = eos.or(default(1).filter(|_| is_absent("tokenizer.ggml.eos_token_id")));
                let unigram = Unigram::new(metadata, &vocabulary, unknown.or(default(2)))?;
                (Algorithm::Unigram(unigram), bos_setting.unwrap_or(false))
            }
            "rwkv" => (Algorithm::Rwkv(Rwkv::new(&vocabulary)?), bos_setting.unwrap_or(false)),
            _ => bail!(UnsupportedModel, "the \"{model}\" tokenizer is not supported"),
        };
        let named_ends = [eos, id("eot")?, id("eom")?, id("fim_pad")?, id("fim_rep")?, id("fim_sep")?];
        let end_tokens = end_tokens::collect(&named_ends, &mut vocabulary);
        let fim = FimTokens::find(metadata, &mut vocabulary)?;
        let pieces =
            Array::of_strings(vocabulary.entries().map(|(_, text, kind)| match (&algorithm, kind) {
                (_, TokenKind::Control | TokenKind::UserDefined | TokenKind::Unknown) => text.to_vec(),
                (_, TokenKind::Unused) => Vec::new(),
                _ if matches!(model, "rwkv" | "tiktoken") => text.to_vec(),
                (Algorithm::Bpe(_), TokenKind::Normal | TokenKind::Byte) => bpe::decode(text),
                (_, TokenKind::Normal | TokenKind::Byte) => sentencepiece::decode(text, kind),
            }));
        Ok(Self {
            specials: Specials::new(metadata, &vocabulary)?,
            suppressed_tokens: suppressed_tokens(metadata, vocabulary.len()),
            longest_token_bytes: pieces.items().map(<[u8]>::len).max().unwrap_or(0),
            vocabulary,
            algorithm,
            pieces,
            end_tokens,
            bos,
            eos,
            fim,
            adds_bos,
            adds_eos,
            separator: separator.or(eos).filter(|_| adds_separator),
        })
    }

    #[expect(clippy::len_without_is_empty, reason = "an empty vocabulary is refused")]
    pub fn len(&self) -> usize {
        self.vocabulary.len()
    }

    pub fn end_tokens(&self) -> &[Token] {
        &self.end_tokens
    }

    pub fn is_control(&self, token: Token) -> bool {
        self.vocabulary.kinds[token as usize].is_control()
    }

    /// Whether a token stands for ordinary text, and is neither a control token nor a tag such as `<think>`.
    pub fn is_text(&self, token: Token) -> bool {
        !self.is_control(token) && !self.vocabulary.is_tag(token) && !self.piece(token).is_empty()
    }

    pub fn adds_space_prefix(&self) -> bool {
        match &self.algorithm {
            Algorithm::Bpe(_) | Algorithm::Rwkv(_) => false,
            Algorithm::Unigram(unigram) => unigram.adds_space_prefix,
            Algorithm::SentencePiece(pieces) => pieces.adds_space_prefix,
            Algorithm::WordPiece(_) => true,
        }
    }

    /// The bytes of a token, which may be part of a character.
    pub fn piece(&self, token: Token) -> &[u8] {
        self.pieces.item(token as usize)
    }

    /// Refuses token ids that are not in the vocabulary.
    pub fn check(&self, tokens: impl IntoIterator<Item = Token>) -> Result<()> {
        match tokens.into_iter().find(|&token| token as usize >= self.len()) {
            Some(token) => {
                bail!(InvalidArgument, "token {token} is outside the vocabulary of {}", self.len())
            }
            None => Ok(()),
        }
    }

    /// Encodes text, and adds no BOS. Control tokens are parsed from their text only if `special` is set.
    pub fn encode(&self, text: &str, special: bool) -> Vec<Token> {
        if special {
            return self.encode_guarded(text, None);
        }
        let mut tokens = Vec::new();
        self.encode_plain(text, true, None, &mut Merger::default(), &mut tokens);
        tokens
    }

    /// Encodes an embedding model's input, with the BOS and EOS tokens that the model expects.
    pub fn encode_document(&self, text: &str) -> Vec<Token> {
        let mut tokens = Vec::from_iter(self.bos.filter(|_| self.adds_bos));
        self.encode_plain(text, true, None, &mut Merger::default(), &mut tokens);
        tokens.extend(self.eos.filter(|_| self.adds_eos));
        tokens
    }

    /// The tokens that a cross-encoder expects before, between and after the two texts of a pair.
    pub fn pair_delimiters(&self) -> [Vec<Token>; 3] {
        let eos = self.eos.filter(|_| self.adds_eos);
        [[self.bos.filter(|_| self.adds_bos), None], [eos, self.separator], [eos, None]]
            .map(|tokens| tokens.into_iter().flatten().collect())
    }

    /// Makes a guard against special-token injection for a `prompt`. `markup` is the chat template's source,
    /// and the delimiters by which a reply is parsed. Tags in it are reserved like control tokens, since
    /// published files label `<tool_call>` and `<think>` as user-defined.
    pub fn guard<'a>(&self, prompt: &str, markup: impl Iterator<Item = &'a str>) -> Result<TextGuard> {
        let mut reserved = self.end_tokens.clone();
        for text in markup {
            self.specials.split(text, None, &|token| self.vocabulary.is_tag(token), &mut |segment| {
                if let Segment::Special(token) = segment {
                    reserved.push(token);
                }
            });
        }
        TextGuard::new(prompt, reserved)
    }

    /// Whether a token may come only from outside the text that `guard` protects.
    fn is_reserved(&self, token: Token, guard: Option<&TextGuard>) -> bool {
        // A template may concatenate such a tag, as in `'<|' + role + '|>'`, so it need not appear in the
        // source.
        let has_bars = || {
            let piece = self.piece(token);
            self.vocabulary.is_tag(token)
                && (piece.starts_with(b"<|") || piece.ends_with(b"|>") || piece.starts_with("<｜".as_bytes()))
        };
        self.is_control(token) || guard.is_some_and(|guard| guard.reserved.contains(&token) || has_bars())
    }

    /// Encodes with control tokens, except for those in text that `guard` protected.
    pub fn encode_guarded(&self, text: &str, guard: Option<&TextGuard>) -> Vec<Token> {
        let mut tokens = Vec::new();
        let mut merger = Merger::default();
        let mark = guard.map(TextGuard::mark);
        let is_reserved = |token| self.is_reserved(token, guard);
        self.specials.split(text, mark, &is_reserved, &mut |segment| match (segment, mark) {
            (Segment::Special(token), _) => tokens.push(token),
            (Segment::Text(text), Some(mark)) => {
                self.encode_plain(&text.replace(mark, ""), true, guard, &mut merger, &mut tokens)
            }
            (Segment::Text(text), None) => self.encode_plain(text, true, guard, &mut merger, &mut tokens),
        });
        tokens
    }

    /// SentencePiece may put a space before text that `starts_text`, and before text after a special token.
    #[inline(never)]
    fn encode_plain(
        &self,
        text: &str,
        mut starts_text: bool,
        guard: Option<&TextGuard>,
        merger: &mut Merger,
        tokens: &mut Vec<Token>,
    ) {
        let is_unreserved = |token| !self.is_reserved(token, guard);
        self.specials.split(text, None, &is_unreserved, &mut |segment| match (segment, &self.algorithm) {
            (Segment::Special(token), _) => {
                tokens.push(token);
                starts_text = true;
            }
            (Segment::Text(text), Algorithm::Bpe(bpe)) => bpe.encode(text, &self.vocabulary, merger, tokens),
            (Segment::Text(text), Algorithm::SentencePiece(pieces)) => {
                pieces.encode(text, starts_text, &self.vocabulary, merger, tokens)
            }
            (Segment::Text(text), Algorithm::Unigram(unigram)) => {
                unigram.encode(text, starts_text, &self.vocabulary, tokens)
            }
            (Segment::Text(text), Algorithm::Rwkv(rwkv)) => rwkv.encode(text, &self.vocabulary, tokens),
            (Segment::Text(text), Algorithm::WordPiece(words)) => {
                words.encode(text, &self.vocabulary, tokens)
            }
        });
    }

    /// The inverse of [`encode`](Self::encode), except for what that drops or normalises. Bytes that are not
    /// UTF-8 become U+FFFD.
    pub fn decode(&self, tokens: &[Token]) -> Result<String> {
        self.check(tokens.iter().copied())?;
        let mut bytes = Vec::new();
        let mut starts_text = true;
        for &token in tokens {
            let piece = self.piece(token);
            let kind = self.vocabulary.kinds[token as usize];
            let is_special = kind.is_control() || kind == TokenKind::UserDefined;
            let has_prefix = starts_text && !is_special && self.adds_space_prefix();
            bytes.extend_from_slice(piece.strip_prefix(b" ").filter(|_| has_prefix).unwrap_or(piece));
            starts_text = is_special;
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// As in llama.cpp, an id that is outside the vocabulary is passed over: it could not be sampled anyway.
fn suppressed_tokens(metadata: &Metadata, vocabulary: usize) -> Vec<Token> {
    let Some(Value::Array(listed)) = metadata.0.get("tokenizer.ggml.suppress_tokens") else {
        return Vec::new();
    };
    let in_vocabulary = |value| match value {
        Value::Int(id, _) if (0..vocabulary as i128).contains(&id) => Some(id as Token),
        _ => None,
    };
    listed.values().filter_map(in_vocabulary).collect()
}
