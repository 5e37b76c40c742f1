//! Cuts a linked module in two, as binaryen's wasm-split does. npm's binaryen does not have that program.
//!
//! The secondary module has the *entries*, and every function that only they reach. It imports all else, the memory
//! too, from the primary's exports, under the module name `primary`. In the primary, each entry becomes a call
//! through a new slot of the function table. Instantiating the secondary fills the slots; until then, a call traps.
//! All data stays in the primary.

use std::{
    collections::HashSet,
    hash::{DefaultHasher, Hasher},
};

use walrus::{
    ConstExpr, ElementItems, ElementKind, ExportItem, FunctionBuilder, FunctionId, FunctionKind, GlobalKind,
    ImportId, ImportKind, ImportedFunction, Module, ModuleConfig, TableId, ir::Value, passes::gc,
};

use crate::Result;

/// Something that one module can import from another, by its index in the module that was cut. Walrus's ids keep
/// that index, but belong to one parse.
#[derive(Clone, Copy, PartialEq)]
enum Item {
    Function(usize),
    Table(usize),
    Memory(usize),
    Global(usize),
}

impl From<&ImportKind> for Item {
    fn from(kind: &ImportKind) -> Self {
        match kind {
            ImportKind::Function(id) => Self::Function(id.index()),
            ImportKind::Table(id) => Self::Table(id.index()),
            ImportKind::Memory(id) => Self::Memory(id.index()),
            ImportKind::Global(id) => Self::Global(id.index()),
            ImportKind::Tag(_) => unimplemented!("panics abort, so there are no exceptions"),
        }
    }
}

/// Takes the entries' function indices. Gives the primary and the secondary module, without function names.
pub fn split(wasm: &[u8], entries: &[usize]) -> Result<(Vec<u8>, Vec<u8>)> {
    let parse =
        || ModuleConfig::new().generate_name_section(false).generate_producers_section(false).parse(wasm);
    let (mut primary, mut secondary) = (parse()?, parse()?);

    let first_slot = add_slots(&mut primary, entries.len())?;
    add_slots(&mut secondary, entries.len())?;
    for (slot, id) in (first_slot..).zip(function_ids(&primary, entries)) {
        replace_with_stub(&mut primary, id, slot)?;
    }
    let exportable = drop_unreached_functions(&mut primary);

    let is_in_primary = |index| exportable.iter().any(|&(item, _)| item == Item::Function(index));
    import_state(&mut secondary);
    import_functions(&mut secondary, |index| is_in_primary(index) && !entries.contains(&index));
    let table = function_table(&secondary)?;
    let slots = ElementKind::Active { table, offset: ConstExpr::Value(Value::I32(first_slot)) };
    let functions = ElementItems::Functions(function_ids(&secondary, entries));
    secondary.elements.add(slots, functions);
    gc::run(&mut secondary);

    let mut digest = DefaultHasher::new();
    digest.write(wasm);
    entries.iter().for_each(|&index| digest.write_usize(index));
    for (number, import) in secondary.imports.iter_mut().enumerate() {
        let item = Item::from(&import.kind);
        import.module = "primary".into();
        // Halves of two different builds would compute nonsense. With the digest in a name, they fail to link.
        import.name = match item == Item::Table(table.index()) {
            true => format!("table {:016x}", digest.finish()),
            false => number.to_string(),
        };
        let (_, export) = exportable.iter().find(|entry| entry.0 == item).ok_or("an import has no export")?;
        primary.exports.add(&import.name, *export);
    }
    Ok((primary.emit_wasm(), secondary.emit_wasm()))
}

fn function_table(module: &Module) -> Result<TableId> {
    Ok(module.tables.main_function_table()?.ok_or("the module has no function table")?)
}

fn function_ids(module: &Module, indices: &[usize]) -> Vec<FunctionId> {
    let ids: Vec<_> = module.funcs.iter().map(|function| function.id()).collect();
    indices.iter().map(|&index| ids[index]).collect()
}

/// Lengthens the function table, and gives the first new slot.
fn add_slots(module: &mut Module, count: usize) -> Result<i32> {
    let table = module.tables.get_mut(function_table(module)?);
    let first = table.initial.try_into()?;
    table.initial += count as u64;
    table.maximum = Some(table.initial);
    Ok(first)
}

fn replace_with_stub(module: &mut Module, id: FunctionId, slot: i32) -> Result<()> {
    let ty = module.funcs.get(id).ty();
    let (params, results) = (module.types.params(ty).to_vec(), module.types.results(ty).to_vec());
    let args: Vec<_> = params.iter().map(|&param| module.locals.add(param)).collect();
    let mut stub = FunctionBuilder::new(&mut module.types, &params, &results);
    for &arg in &args {
        stub.func_body().local_get(arg);
    }
    stub.func_body().i32_const(slot).call_indirect(ty, function_table(module)?);
    module.funcs.get_mut(id).kind = FunctionKind::Local(stub.local_func(args));
    Ok(())
}

/// Gives all that is left. Imported functions and state are kept even if they are not reached, because the secondary
/// can get them only from here.
fn drop_unreached_functions(module: &mut Module) -> Vec<(Item, ExportItem)> {
    let list = |module: &Module| {
        let mut items: Vec<(Item, ExportItem)> = Vec::new();
        items.extend(module.funcs.iter().map(|it| (Item::Function(it.id().index()), it.id().into())));
        items.extend(module.tables.iter().map(|it| (Item::Table(it.id().index()), it.id().into())));
        items.extend(module.memories.iter().map(|it| (Item::Memory(it.id().index()), it.id().into())));
        items.extend(module.globals.iter().map(|it| (Item::Global(it.id().index()), it.id().into())));
        items
    };
    let local: HashSet<_> = module.funcs.iter_local().map(|(id, _)| id).collect();
    let roots: Vec<_> = list(module)
        .into_iter()
        .filter(|(_, export)| !matches!(export, ExportItem::Function(id) if local.contains(id)))
        .map(|(_, export)| module.exports.add("", export))
        .collect();
    gc::run(module);
    roots.into_iter().for_each(|root| module.exports.delete(root));
    list(module)
}

/// Turns the tables, memory and globals into imports, and removes all that would initialise or export anything.
fn import_state(module: &mut Module) {
    module.start = None;
    let exports: Vec<_> = module.exports.iter().map(|export| export.id()).collect();
    exports.into_iter().for_each(|id| module.exports.delete(id));
    let elements: Vec<_> = module.elements.iter().map(|element| element.id()).collect();
    elements.into_iter().for_each(|id| module.elements.delete(id));
    let data: Vec<_> = module.data.iter().map(|data| data.id()).collect();
    data.into_iter().for_each(|id| module.data.delete(id));

    let mut import = |kind: ImportKind| -> ImportId { module.imports.add("", "", kind) };
    for table in module.tables.iter_mut() {
        table.elem_segments.clear();
        table.import = table.import.or_else(|| Some(import(table.id().into())));
    }
    for memory in module.memories.iter_mut() {
        memory.data_segments.clear();
        memory.import = memory.import.or_else(|| Some(import(memory.id().into())));
    }
    let globals: Vec<_> = module.globals.iter().map(|global| global.id()).collect();
    for id in globals {
        if let kind @ GlobalKind::Local(_) = &mut module.globals.get_mut(id).kind {
            *kind = GlobalKind::Import(import(id.into()));
        }
    }
}

fn import_functions(module: &mut Module, is_imported: impl Fn(usize) -> bool) {
    for function in module.funcs.iter_mut() {
        if matches!(function.kind, FunctionKind::Local(_)) && is_imported(function.id().index()) {
            let import = module.imports.add("", "", function.id());
            function.kind = FunctionKind::Import(ImportedFunction { import, ty: function.ty() });
        }
    }
}
