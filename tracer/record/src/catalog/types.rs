//! The vocabulary in which calls are described.

use std::ops::RangeInclusive;

use ibtrace_ebpf::spec::{extra, fold};

use super::meaning::{Effect, Object, Ranks};
use crate::trace::Call;

/// Constants and their C names.
pub type Names = &'static [(u32, &'static str)];

/// The [`Names`] of some errno values.
macro_rules! errnos {
    ($($name:ident),+) => { &[$((libc::$name as u32, stringify!($name))),+] };
}
pub(super) use errnos;

/// The C name of `value`.
pub(crate) fn name_of(names: Names, value: u32) -> Option<&'static str> {
    names
        .iter()
        .find(|(known, _)| *known == value)
        .map(|(_, name)| *name)
}

/// How some bytes of the target are to be read.
#[derive(Clone, Copy, Debug)]
pub enum Type {
    /// An unsigned number of this many bytes.
    Unsigned(u8),
    /// A C `int`.
    Int,
    /// A C `float`, in memory.
    Float,
    /// A pointer, handle, key or bit field of this many bytes, shown in hexadecimal.
    Hex(u8),
    /// One of some constants, in this many bytes.
    Enum(u8, Names),
    /// A set of bits, in this many bytes.
    Flags(u8, Names),
    /// An RDMA address.
    Gid,
    /// A big-endian 64-bit identifier.
    Guid,
    /// A character array of this length.
    Text(u16),
    /// A C string, of which at most this many bytes are captured.
    String(u16),
    /// A `struct sockaddr`, as long as the named argument says, or else an internet one.
    SocketAddress(Option<&'static str>),
    /// This many opaque bytes. Only a digest is kept: it matches across ranks, and grants no access.
    Opaque(u16),
    Struct(&'static Layout),
    /// A struct of which only the fields that the named argument selects mean anything.
    Masked(&'static Layout, &'static str),
    /// As many elements as the named argument says, of which at most `limit` are captured.
    Array {
        of: &'static Type,
        count: &'static str,
        limit: u8,
    },
}

pub(super) const U8: Type = Type::Unsigned(1);
pub(super) const U16: Type = Type::Unsigned(2);
pub(super) const U32: Type = Type::Unsigned(4);
pub(super) const U64: Type = Type::Unsigned(8);
pub(super) const INT: Type = Type::Int;
pub(super) const HEX32: Type = Type::Hex(4);
pub(super) const PTR: Type = Type::Hex(8);

impl Type {
    /// The bytes that decoding needs: for a struct, up to the end of its last described field.
    pub(crate) fn size(self) -> u16 {
        match self {
            Self::Unsigned(size) | Self::Hex(size) | Self::Enum(size, _) | Self::Flags(size, _) => {
                size.into()
            }
            Self::Int | Self::Float => 4,
            Self::Guid => 8,
            Self::Gid => 16,
            Self::Text(size) | Self::String(size) | Self::Opaque(size) => size,
            Self::SocketAddress(Some(_)) => size_of::<libc::sockaddr_un>() as u16,
            Self::SocketAddress(None) => size_of::<libc::sockaddr_in6>() as u16,
            Self::Struct(layout) | Self::Masked(layout, _) => layout
                .fields
                .iter()
                .map(|field| field.offset + field.ty.size())
                .max()
                .unwrap_or(0),
            Self::Array { of, limit, .. } => of.size() * u16::from(limit),
        }
    }
}

/// The fields of a C struct that are worth showing.
#[derive(Debug)]
pub struct Layout {
    /// For the check against the C headers.
    pub c_name: &'static str,
    pub fields: &'static [Field],
}

#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub name: &'static str,
    pub offset: u16,
    pub ty: Type,
    /// The bit that selects this field in a [`Type::Masked`] struct.
    pub selector: u32,
}

pub(super) const fn field(name: &'static str, offset: u16, ty: Type) -> Field {
    Field {
        name,
        offset,
        ty,
        selector: 0,
    }
}

impl Field {
    pub(super) const fn when(self, selector: u32) -> Self {
        Self { selector, ..self }
    }
}

/// How an argument reaches the function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// In a register or a stack word.
    Value,
    /// By pointer, read at entry.
    In,
    /// By pointer, read at a successful return.
    Out,
    /// A large struct by value, which takes no register.
    OnStack,
}

#[derive(Clone, Copy, Debug)]
pub struct Arg {
    pub name: &'static str,
    pub pass: Pass,
    pub ty: Type,
}

const fn arg(name: &'static str, pass: Pass, ty: Type) -> Arg {
    Arg { name, pass, ty }
}

pub(super) const fn val(name: &'static str, ty: Type) -> Arg {
    arg(name, Pass::Value, ty)
}

pub(super) const fn ptr(name: &'static str) -> Arg {
    val(name, PTR)
}

pub(super) const fn input(name: &'static str, ty: Type) -> Arg {
    arg(name, Pass::In, ty)
}

pub(super) const fn output(name: &'static str, ty: Type) -> Arg {
    arg(name, Pass::Out, ty)
}

/// A struct of more than 16 bytes, by value. aarch64 passes a pointer to a copy.
pub(super) const fn on_stack(name: &'static str, ty: Type) -> Arg {
    if ibtrace_ebpf::abi::AARCH64 {
        input(name, ty)
    } else {
        arg(name, Pass::OnStack, ty)
    }
}

/// A member of a C struct.
#[derive(Clone, Copy, Debug)]
pub struct StructMember {
    /// For the check against the C headers.
    pub of: &'static str,
    pub field: Field,
}

pub(super) const fn member(
    of: &'static str,
    name: &'static str,
    offset: u16,
    ty: Type,
) -> StructMember {
    StructMember {
        of,
        field: field(name, offset, ty),
    }
}

/// A fact about the object behind a handle, so that a call explains itself even when the object's
/// creation was not seen.
#[derive(Clone, Copy, Debug)]
pub struct Detail {
    pub name: &'static str,
    /// The members to follow from the handle; all but the last are pointers.
    pub path: &'static [StructMember],
}

/// How a call reports failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Returns {
    Void,
    /// A `bool`, which is an answer either way.
    Bool,
    /// Null, with the cause in errno.
    Pointer,
    /// An errno value, of either sign; errno itself may be stale.
    Errno,
    /// -1, with the cause in errno.
    MinusOne,
    /// A descriptor, or -1 with the cause in errno.
    Descriptor,
    /// An `EAI_` code.
    Lookup,
    /// A count, or a negated errno value.
    Count,
    /// A `CUresult`.
    Cuda,
    /// A `cudaError_t`.
    CudaRuntime,
    /// An `ncclResult_t`.
    Nccl,
}

/// Calls that are traced only on request, since they are so many.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Always,
    DataPath,
    Launches,
}

/// A function pointer in `struct verbs_context`, through which `verbs.h` makes a call.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    /// For the check against the C headers.
    pub member: &'static str,
    /// From the `struct ibv_context` that programs hold, which is the last member.
    pub offset: i16,
}

/// One signature of one traced function.
#[derive(Clone, Debug)]
pub struct Signature {
    /// The exported name, without a `_vN` or `_ptsz` suffix.
    pub symbol: &'static str,
    /// The `_vN` variants that have these arguments; the plain name is 1.
    pub versions: RangeInclusive<u8>,
    pub args: &'static [Arg],
    pub returns: Returns,
    /// Read at entry from the first argument.
    pub subject: &'static [Detail],
    /// Read from the object that the call returns, or from its output `product_in`.
    pub product: &'static [Detail],
    /// Whether the call may block at a cancellation point or throw. The kernel's return probe
    /// replaces the return address, which breaks unwinding, so such a call never gets one.
    pub may_unwind: bool,
    /// Whether another library overwrites the function's opening with a jump to a hook of its own.
    pub is_hooked: bool,
    /// Whether a process that has not used the library yet begins with this call.
    pub is_first: bool,
    pub product_in: Option<&'static str>,
    /// Where the function is found if it has no symbol.
    pub operation: Option<Operation>,
    pub tier: Tier,
    /// Whether its probe may be removed for a while to keep within the budget.
    pub sheddable: bool,
    /// Whether it is made at every step, and tells nothing of progress or of waits.
    pub is_incidental: bool,
    pub fold: u8,
    pub extra: u8,
    pub effect: Effect,
    /// The argument that holds the handle of the object which it creates, modifies or destroys.
    /// Without one, the handle is what it returns.
    pub handle: Option<&'static str>,
    pub ranks: Option<Ranks>,
    /// Whether it only puts work on a stream, so that its duration is not that of the work.
    pub is_async: bool,
    /// Whether its purpose is to wait for something that may never come.
    pub waits_by_design: bool,
    /// At most two errors that are routine. The probe gathers no evidence for them.
    pub routine: Names,
    /// Takes the place of `routine` outside the probe, where the whole record is at hand.
    pub routine_if: Option<fn(&Call, &str) -> bool>,
}

pub(super) const fn call(
    symbol: &'static str,
    returns: Returns,
    args: &'static [Arg],
) -> Signature {
    Signature {
        symbol,
        versions: 1..=1,
        args,
        returns,
        subject: &[],
        product: &[],
        may_unwind: false,
        is_hooked: false,
        is_first: false,
        product_in: None,
        operation: None,
        tier: Tier::Always,
        sheddable: false,
        is_incidental: false,
        fold: fold::NONE,
        extra: extra::NONE,
        effect: Effect::None,
        handle: None,
        ranks: None,
        is_async: false,
        waits_by_design: false,
        routine: &[],
        routine_if: None,
    }
}

impl Signature {
    pub(super) const fn versions(self, versions: RangeInclusive<u8>) -> Self {
        Self { versions, ..self }
    }

    pub(super) const fn on(self, subject: &'static [Detail]) -> Self {
        Self { subject, ..self }
    }

    pub(super) const fn does(self, effect: Effect) -> Self {
        Self { effect, ..self }
    }

    /// For a call that returns the handle of a new object.
    pub(super) const fn returns_new(mut self, object: Object, product: &'static [Detail]) -> Self {
        self.product = product;
        self.does(Effect::Creates(object))
    }

    const fn affects(mut self, effect: Effect, handle: &'static str) -> Self {
        self.handle = Some(handle);
        self.does(effect)
    }

    pub(super) const fn creates(self, object: Object, handle: &'static str) -> Self {
        self.affects(Effect::Creates(object), handle)
    }

    pub(super) const fn modifies(self, object: Object, handle: &'static str) -> Self {
        self.affects(Effect::Modifies(object), handle)
    }

    pub(super) const fn destroys(self, object: Object, handle: &'static str) -> Self {
        self.affects(Effect::Destroys(object), handle)
    }

    pub(super) const fn ranks(mut self, ranks: Ranks) -> Self {
        self.ranks = Some(ranks);
        self
    }

    pub(super) const fn asynchronous(mut self) -> Self {
        self.is_async = true;
        self
    }

    pub(super) const fn waits_by_design(mut self) -> Self {
        self.waits_by_design = true;
        self
    }

    pub(super) const fn may_unwind(mut self) -> Self {
        self.may_unwind = true;
        self
    }

    pub(super) const fn hooked(mut self) -> Self {
        self.is_hooked = true;
        self
    }

    pub(super) const fn first(mut self) -> Self {
        self.is_first = true;
        self
    }

    pub(super) const fn makes_in(
        mut self,
        output: &'static str,
        product: &'static [Detail],
    ) -> Self {
        self.product = product;
        self.product_in = Some(output);
        self
    }

    pub(super) const fn through(mut self, member: &'static str, offset: i16) -> Self {
        self.operation = Some(Operation { member, offset });
        self
    }

    /// For a call that is made often, and that no diagnosis of the set-up depends on.
    pub(super) const fn sheddable(mut self) -> Self {
        self.sheddable = true;
        self
    }

    pub(super) const fn incidental(mut self) -> Self {
        self.is_incidental = true;
        self.sheddable()
    }

    pub(super) const fn only_with(mut self, tier: Tier) -> Self {
        self.tier = tier;
        self.sheddable()
    }

    pub(super) const fn folded(mut self, fold: u8) -> Self {
        self.fold = fold;
        self.sheddable()
    }

    pub(super) const fn with(self, extra: u8) -> Self {
        Self { extra, ..self }
    }

    pub(super) const fn routine(self, routine: Names) -> Self {
        assert!(routine.len() <= 2);
        Self { routine, ..self }
    }

    pub(super) const fn routine_if(mut self, test: fn(&Call, &str) -> bool) -> Self {
        self.routine_if = Some(test);
        self
    }
}
