//! Reads a module of one kernel, in as much of PTX as `copy_pieces` is written in.

/// The first registers of every thread. The kernel's parameters follow, and then its own.
const SPECIAL_REGISTERS: [&str; 4] = ["%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x"];

pub(crate) struct Kernel {
    pub(crate) name: String,
    /// The bits in each.
    pub(crate) parameters: Vec<u32>,
    pub(crate) registers: usize,
    pub(crate) code: Vec<Instruction>,
}

pub(crate) struct Instruction {
    /// The register that must be true for it to run.
    pub(crate) guard: Option<usize>,
    pub(crate) action: Action,
}

pub(crate) enum Action {
    Compute {
        target: usize,
        bits: u32,
        function: Function,
        operands: [Operand; 3],
    },
    Load(Access),
    Store(Access),
    Branch(usize),
    Return,
}

type Function = fn(u64, u64, u64) -> u64;

#[derive(Clone, Copy)]
pub(crate) enum Operand {
    Register(usize),
    Constant(u64),
}

/// Of global memory, with `width` bytes for each register.
pub(crate) struct Access {
    pub(crate) base: usize,
    pub(crate) offset: u64,
    pub(crate) registers: Vec<usize>,
    pub(crate) width: usize,
}

#[derive(Default)]
struct Names<'a> {
    /// With the bits in each.
    registers: Vec<(&'a str, u32)>,
    labels: Vec<(&'a str, usize)>,
}

impl Kernel {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let lines = text.lines().filter_map(|line| line.split("//").next());
        let text = lines.collect::<Vec<_>>().join("\n");
        let (name, rest) = text.split_once(".entry")?.1.split_once('(')?;
        let (parameter_list, rest) = rest.split_once(')')?;
        let body = rest.split_once('{')?.1.trim_end().strip_suffix('}')?;

        let mut names = Names::default();
        names.registers.extend(SPECIAL_REGISTERS.map(|it| (it, 32)));
        for parameter in parameter_list.split(',') {
            names.declare(parameter.trim().strip_prefix(".param")?)?;
        }
        let parameters = names.registers[SPECIAL_REGISTERS.len()..].iter();
        let parameters = parameters.map(|&(_, bits)| bits).collect();

        let mut statements = Vec::new();
        for mut statement in body.trim_end().split_terminator(';') {
            while let Some((label, rest)) = statement.split_once(':') {
                names.labels.push((label.trim(), statements.len()));
                statement = rest;
            }
            match statement.trim().strip_prefix(".reg") {
                Some(declaration) => names.declare(declaration)?,
                None => statements.push(statement),
            }
        }
        let code = statements.iter().map(|text| names.instruction(text));
        Some(Self {
            name: name.trim().to_owned(),
            parameters,
            registers: names.registers.len(),
            code: code.collect::<Option<_>>()?,
        })
    }
}

impl<'a> Names<'a> {
    fn declare(&mut self, text: &'a str) -> Option<()> {
        let mut words = words(text);
        let bits = bits(words.next()?)?;
        self.registers.extend(words.map(|name| (name, bits)));
        Some(())
    }

    fn instruction(&self, text: &str) -> Option<Instruction> {
        let mut words = words(text).peekable();
        let guard = match words.next_if(|word| word.starts_with('@')) {
            Some(guard) => Some(self.register(&guard[1..], 1)?),
            None => None,
        };
        let action = self.action(words.next()?, &words.collect::<Vec<_>>())?;
        Some(Instruction { guard, action })
    }

    fn action(&self, opcode: &str, operands: &[&str]) -> Option<Action> {
        Some(match (opcode, operands) {
            ("ret", []) => Action::Return,
            ("bra", [label]) => Action::Branch(self.labels.iter().find(|it| it.0 == *label)?.1),
            (_, [registers @ .., address]) if opcode.starts_with("ld.global.") => {
                Action::Load(self.access(opcode, address, registers)?)
            }
            (_, [address, registers @ ..]) if opcode.starts_with("st.global.") => {
                Action::Store(self.access(opcode, address, registers)?)
            }
            (_, [target, sources @ ..]) => self.computation(opcode, target, sources)?,
            _ => return None,
        })
    }

    fn computation(&self, opcode: &str, target: &str, sources: &[&str]) -> Option<Action> {
        let n = bits(opcode)?;
        // The bits in the result, and in each operand.
        let (bits, widths, function): (_, &[_], Function) = match opcode.rsplit_once('.')?.0 {
            "mov" | "ld.param" => (n, &[n], |a, _, _| a),
            "cvt.u64" => (64, &[n], |a, _, _| a),
            "add" => (n, &[n, n], |a, b, _| a.wrapping_add(b)),
            "and" => (n, &[n, n], |a, b, _| a & b),
            "or" => (n, &[n, n], |a, b, _| a | b),
            "mul.lo" => (n, &[n, n], |a, b, _| a.wrapping_mul(b)),
            "mad.lo" => (n, &[n, n, n], |a, b, c| a.wrapping_mul(b).wrapping_add(c)),
            "mad.wide" => (2 * n, &[n, n, 2 * n], |a, b, c| (a * b).wrapping_add(c)),
            "setp.ge" => (1, &[n, n], |a, b, _| u64::from(a >= b)),
            "setp.ne" => (1, &[n, n], |a, b, _| u64::from(a != b)),
            _ => return None,
        };
        let mut operands = [Operand::Constant(0); 3];
        for ((operand, source), &width) in operands.iter_mut().zip(sources).zip(widths) {
            *operand = match source.parse::<i64>() {
                Ok(constant) => Operand::Constant(truncate(constant as u64, width)),
                Err(_) => Operand::Register(self.register(source, width)?),
            };
        }
        (sources.len() == widths.len()).then_some(Action::Compute {
            target: self.register(target, bits)?,
            bits,
            function,
            operands,
        })
    }

    fn access(&self, opcode: &str, address: &str, registers: &[&str]) -> Option<Access> {
        let (bits, count) = (bits(opcode)?, if opcode.contains(".v2.") { 2 } else { 1 });
        let (base, offset) = address.split_once('+').unwrap_or((address, "0"));
        // Single bytes go through wider registers.
        let register = |name: &&str| self.register(name, bits.max(32));
        (registers.len() == count).then_some(Access {
            base: self.register(base, 64)?,
            offset: offset.parse().ok()?,
            registers: registers.iter().map(register).collect::<Option<_>>()?,
            width: bits as usize / 8,
        })
    }

    fn register(&self, name: &str, bits: u32) -> Option<usize> {
        self.registers.iter().position(|it| *it == (name, bits))
    }
}

pub(crate) fn truncate(value: u64, bits: u32) -> u64 {
    value & (u64::MAX >> (64 - bits))
}

/// The size of the type with which `word` ends. Signed types are not known.
fn bits(word: &str) -> Option<u32> {
    match word.rsplit_once('.')?.1 {
        "pred" => Some(1),
        "u8" => Some(8),
        "u32" | "b32" => Some(32),
        "u64" | "b64" => Some(64),
        _ => None,
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let is_separator = |it: char| it.is_whitespace() || ",[]{}".contains(it);
    text.split(is_separator).filter(|word| !word.is_empty())
}
