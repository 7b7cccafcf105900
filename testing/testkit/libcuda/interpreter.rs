//! Runs the PTX of a kernel, one thread after another.

use crate::{
    global::Global,
    ptx::{Access, Action, Kernel, Operand, truncate},
    *,
};

/// What a register holds before it is written.
const GARBAGE: u64 = 0xCDCD_CDCD_CDCD_CDCD;

#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub(crate) blocks: u32,
    pub(crate) threads: u32,
}

pub(crate) fn run(
    kernel: &Kernel,
    grid: Grid,
    arguments: &[u64],
    memory: &Global,
) -> Result<(), Status> {
    let mut blocks: Vec<_> = (0..grid.blocks).collect();
    random::shuffle(&mut blocks);
    let mut registers = Vec::new();
    for block in blocks {
        for thread in 0..grid.threads {
            registers.clear();
            registers.extend([thread, grid.threads, block, grid.blocks].map(u64::from));
            registers.extend(arguments);
            registers.resize(kernel.registers, GARBAGE);
            run_thread(kernel, &mut registers, memory)?;
        }
    }
    Ok(())
}

fn run_thread(kernel: &Kernel, registers: &mut [u64], memory: &Global) -> Result<(), Status> {
    let mut next = 0;
    while let Some(instruction) = kernel.code.get(next) {
        next += 1;
        if instruction.guard.is_some_and(|guard| registers[guard] == 0) {
            continue;
        }
        match &instruction.action {
            Action::Compute {
                target,
                bits,
                function,
                operands,
            } => {
                let [a, b, c] = operands.map(|operand| match operand {
                    Operand::Register(index) => registers[index],
                    Operand::Constant(value) => value,
                });
                registers[*target] = truncate(function(a, b, c), *bits);
            }
            Action::Load(access) => {
                for (addr, &index) in addresses(access, registers)?.zip(&access.registers) {
                    registers[index] = memory.load(addr, access.width)?;
                }
            }
            Action::Store(access) => {
                for (addr, &index) in addresses(access, registers)?.zip(&access.registers) {
                    memory.store(addr, access.width, registers[index])?;
                }
            }
            Action::Branch(target) => next = *target,
            Action::Return => break,
        }
    }
    Ok(())
}

/// The address of each element. A vector must be aligned as a whole.
fn addresses(
    access: &Access,
    registers: &[u64],
) -> Result<impl Iterator<Item = usize> + use<>, Status> {
    let start = registers[access.base].wrapping_add(access.offset) as usize;
    let len = access.width * access.registers.len();
    require(start.is_multiple_of(len), MISALIGNED_ADDRESS)?;
    Ok((start..=start + (len - 1)).step_by(access.width))
}
