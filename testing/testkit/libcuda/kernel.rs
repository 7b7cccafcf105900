//! Modules, and launches of the one kernel there is: `copy_pieces(table, count)`.

use std::ffi::{CStr, c_char, c_void};

use crate::{
    global::Global, handles::Handles, interpreter::Grid, ptx::Kernel, queue::Job, stream::Stream, *,
};

/// A launch that moves more is not interpreted, which would take too long.
const MAX_INTERPRETED: usize = 64 << 10;
const MAX_THREADS: u32 = 1024;
/// An entry of the table is three words: from, to and len.
const WORD: usize = 8;

static MODULES: Handles<Kernel> = Handles::starting_at(3 << 32);
static FUNCTIONS: Handles<&Kernel> = Handles::starting_at(4 << 32);

fn run(
    kernel: &Kernel,
    grid: Grid,
    table: usize,
    count: usize,
    memory: &Global,
) -> Result<(), Status> {
    let entry = |index: usize| {
        let word = |field| memory.load(table + (3 * index + field) * WORD, WORD);
        Ok([word(0)?, word(1)?, word(2)?].map(|word| word as usize))
    };
    let mut pieces = (0..count).map(entry).collect::<Result<Vec<_>, Status>>()?;
    let total = pieces
        .iter()
        .map(|[.., len]| *len)
        .fold(0, usize::saturating_add);
    if total <= MAX_INTERPRETED {
        interpreter::run(kernel, grid, &[table as u64, count as u64], memory)?;
    } else {
        random::shuffle(&mut pieces);
        for &[from, to, len] in &pieces {
            memory.copy(from, to, len)?;
        }
    }
    if refuses("wrong-kernel") {
        for &[_, to, _] in pieces.iter().filter(|[.., len]| *len > 0) {
            memory.store(to, 1, !memory.load(to, 1)?)?;
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: &mut usize, image: *const c_char) -> Status {
    call(|| {
        // SAFETY: an image of PTX is a C string.
        let text = unsafe { CStr::from_ptr(image) }.to_str().ok();
        let kernel = text.and_then(Kernel::parse).ok_or(INVALID_PTX)?;
        require(
            kernel.parameters == [64, 32] && !refuses("ptx"),
            INVALID_PTX,
        )?;
        *module = MODULES.add(kernel)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: &mut usize,
    module: usize,
    name: *const c_char,
) -> Status {
    call(|| {
        let kernel = MODULES.get(module)?;
        // SAFETY: the name is a C string.
        let name = unsafe { CStr::from_ptr(name) };
        require(name.to_bytes() == kernel.name.as_bytes(), NOT_FOUND)?;
        *function = FUNCTIONS.add(kernel)?;
        Ok(())
    })
}

/// The arguments are read now, and the table when the kernel runs.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: usize,
    blocks: u32,
    blocks_y: u32,
    blocks_z: u32,
    threads: u32,
    threads_y: u32,
    threads_z: u32,
    _shared_bytes: u32,
    stream: usize,
    arguments: Option<&[*const c_void; 2]>,
    extra: *const c_void,
) -> Status {
    call(|| {
        let (kernel, stream) = (*FUNCTIONS.get(function)?, Stream::non_blocking(stream)?);
        let is_flat = [blocks_y, blocks_z, threads_y, threads_z] == [1; 4];
        let fits = blocks.cast_signed() > 0 && (1..=MAX_THREADS).contains(&threads);
        require(is_flat && fits && extra.is_null(), INVALID_VALUE)?;
        let [table, count] = *arguments.ok_or(INVALID_VALUE)?;
        // SAFETY: each points at an argument of the kernel, whose types were checked on loading.
        let (table, count) = unsafe { (*table.cast::<usize>(), *count.cast::<u32>() as usize) };
        let (grid, device) = (Grid { blocks, threads }, device::current()?.index);
        counts::LAUNCHES.add(1);
        let launch = move || run(kernel, grid, table, count, &Global::of(device));
        stream.push(Job::Copy(Box::new(launch)));
        Ok(())
    })
}
