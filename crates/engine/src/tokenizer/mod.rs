//! Text to tokens and back, from the vocabulary in a GGUF file.

mod bpe;
mod merge;
mod pretokenize;
mod sentencepiece;
mod specials;
mod vocabulary;

use alloc::{string::String, vec::Vec};

pub use pretokenize::PreTokenizer;
pub use specials::TextGuard;
pub use vocabulary::TokenKind;

use self::{
    bpe::Bpe,
    merge::Merger,
    sentencepiece::SentencePiece,
    specials::{Segment, Specials},
    vocabulary::Vocabulary,
};
use crate::{
    Result, Token, bail, ensure,
    gguf::{Array, Metadata},
};

/// Files name one end token at most three ways, but models also end turns with these.
const END_TEXTS: &[&str] = &[
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<EOT>",
];

enum Algorithm {
    Bpe(Bpe),
    SentencePiece(SentencePiece),
}

pub struct Tokenizer {
    vocabulary: Vocabulary,
    algorithm: Algorithm,
    /// The bytes that each token stands for.
    pieces: Array,
    control: Specials,
    user_defined: Specials,
    end_tokens: Vec<Token>,
    pub bos: Option<Token>,
    pub eos: Option<Token>,
    /// Whether the model expects `bos` before a prompt.
    pub adds_bos: bool,
}

impl Tokenizer {
    pub fn new(metadata: &Metadata) -> Result<Self> {
        let Some(model) = metadata.string("tokenizer.ggml.model")? else {
            bail!(UnsupportedModel, "the file has no vocabulary, so it is not a language model");
        };
        ensure!(
            matches!(model, "gpt2" | "llama"),
            UnsupportedModel,
            "the \"{model}\" tokenizer is not supported"
        );
        let vocabulary = Vocabulary::new(metadata)?;
        let id = |key: &str, default: Option<usize>| -> Result<Option<Token>> {
            let key = alloc::format!("tokenizer.ggml.{key}_token_id");
            // Some files write "none" as the largest number.
            let Some(id) = metadata.int(&key)?.or(default).filter(|&id| id != u32::MAX as usize) else {
                return Ok(None);
            };
            ensure!(id < vocabulary.len(), CorruptModel, "metadata {key} is outside the vocabulary");
            Ok(Some(id as Token))
        };
        let (algorithm, bos, eos, adds_bos) = if model == "gpt2" {
            let bpe = Bpe::new(metadata, &vocabulary)?;
            let adds_bos = bpe.pre_tokenizer.adds_bos;
            (Algorithm::Bpe(bpe), id("bos", None)?, id("eos", None)?, adds_bos)
        } else {
            let pieces = SentencePiece::new(metadata, &vocabulary, id("unknown", Some(0))?)?;
            (Algorithm::SentencePiece(pieces), id("bos", Some(1))?, id("eos", Some(2))?, true)
        };

        let named = END_TEXTS.iter().filter_map(|text| vocabulary.find(text.as_bytes()));
        let end_tokens: Vec<Token> =
            [eos, id("eot", None)?, id("eom", None)?].into_iter().flatten().chain(named.clone()).collect();
        let named: Vec<Token> = named.collect();
        let mut vocabulary = vocabulary;
        // Converters often mislabel these, and a user must not be able to type one.
        named.iter().for_each(|&token| vocabulary.kinds[token as usize] = TokenKind::Control);

        let pieces =
            Array::of_strings(vocabulary.entries().map(|(_, text, kind)| match (&algorithm, kind) {
                (_, TokenKind::Control | TokenKind::UserDefined | TokenKind::Unknown) => text.to_vec(),
                (_, TokenKind::Unused) => Vec::new(),
                (Algorithm::Bpe(_), TokenKind::Normal | TokenKind::Byte) => bpe::decode(text),
                (Algorithm::SentencePiece(_), TokenKind::Normal | TokenKind::Byte) => {
                    sentencepiece::decode(text, kind)
                }
            }));
        Ok(Self {
            control: Specials::new(&vocabulary, TokenKind::is_control)?,
            user_defined: Specials::new(&vocabulary, |kind| kind == TokenKind::UserDefined)?,
            adds_bos: metadata.bool("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos),
            vocabulary,
            algorithm,
            pieces,
            end_tokens,
            bos,
            eos,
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

    pub fn adds_space_prefix(&self) -> bool {
        matches!(&self.algorithm, Algorithm::SentencePiece(pieces) if pieces.adds_space_prefix)
    }

    /// The bytes of a token, which may be part of a character.
    pub fn piece(&self, token: Token) -> &[u8] {
        self.pieces.item(token as usize)
    }

    /// Refuses ids from outside that are not in the vocabulary.
    pub fn check(&self, tokens: impl IntoIterator<Item = Token>) -> Result<()> {
        match tokens.into_iter().find(|&token| token as usize >= self.len()) {
            Some(token) => {
                bail!(InvalidArgument, "token {token} is outside the vocabulary of {}", self.len())
            }
            None => Ok(()),
        }
    }

    /// Adds no BOS. Control tokens are read from their text only if `special` is set.
    pub fn encode(&self, text: &str, special: bool) -> Vec<Token> {
        if special {
            return self.encode_guarded(text, None);
        }
        let mut tokens = Vec::new();
        self.encode_plain(text, &mut Merger::default(), &mut tokens);
        tokens
    }

    /// A guard for `texts`, which are about to be put through a template.
    pub fn guard<'a>(&self, texts: impl Iterator<Item = &'a str>) -> Result<TextGuard<'_>> {
        TextGuard::new(&self.control, texts)
    }

    /// Encodes with control tokens, except for those in text that `guard` protected.
    pub fn encode_guarded(&self, text: &str, guard: Option<&TextGuard>) -> Vec<Token> {
        let (mut tokens, mut merger) = (Vec::new(), Merger::default());
        let mark = guard.map(TextGuard::mark);
        self.control.split(text, mark, &mut |segment| match (segment, mark) {
            (Segment::Special(token), _) => tokens.push(token),
            (Segment::Text(text), Some(mark)) => {
                self.encode_plain(&text.replace(mark, ""), &mut merger, &mut tokens)
            }
            (Segment::Text(text), None) => self.encode_plain(text, &mut merger, &mut tokens),
        });
        tokens
    }

    fn encode_plain(&self, text: &str, merger: &mut Merger, tokens: &mut Vec<Token>) {
        self.user_defined.split(text, None, &mut |segment| match (segment, &self.algorithm) {
            (Segment::Special(token), _) => tokens.push(token),
            (Segment::Text(text), Algorithm::Bpe(bpe)) => bpe.encode(text, &self.vocabulary, merger, tokens),
            (Segment::Text(text), Algorithm::SentencePiece(pieces)) => {
                pieces.encode(text, &self.vocabulary, merger, tokens)
            }
        });
    }

    /// The inverse of [`encode`](Self::encode). Bytes that are not UTF-8 become U+FFFD.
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
