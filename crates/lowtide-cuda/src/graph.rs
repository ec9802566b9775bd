//! A plan as a CUDA graph: a chain of kernel nodes, recorded once and replayed for each call.
//!
//! Addresses in the arena and among the weights never change, so they are written into the nodes' arguments once.
//! Addresses in the caller's memory are patched before a call, and only in the nodes where they have changed.
//!
//! A graph cannot be stopped once it is launched. So a very long plan is cut into segments, each a graph of its own,
//! and interrupts are checked between them. Most plans have one segment.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use lowtide_compile::{Call, Executable, Place, Plan};
use lowtide_error::Result;
use lowtide_nvidia::driver::{Driver, Edge, Handle, KernelNode, LaunchAttribute, LaunchConfig};
use lowtide_nvidia::{Context, Module, Modules, Owned};
use lowtide_os::interrupt;

use crate::card::Card;
use crate::launch::{self, Grid, Pointer};

/// The most work in a segment, in floating-point operations for each multiprocessor. That takes under a tenth of a
/// second in plain f32.
const SEGMENT_FLOPS: u64 = 15_000_000_000;

/// The overhead of one launch, as the number of operations that the whole card does in the same time.
const LAUNCH_FLOPS: u64 = 100_000_000;
/// The cost of reading or writing one element, in the same unit.
const ELEMENT_FLOPS: u64 = 100;

/// The GPU addresses that stay the same from call to call.
pub struct Addresses<'a> {
    pub arena: usize,
    pub weights: &'a [usize],
    pub fault_word: usize,
}

/// A plan that one lane has prepared.
pub struct Graph {
    pub plan: Arc<Plan>,
    segments: Vec<Segment>,
    nodes: Vec<Node>,
}

/// A run of consecutive nodes, as an instantiated graph.
struct Segment {
    instance: Owned,
    /// The graph that the instance was made from. It must stay alive, because updates identify nodes by its handles.
    _template: Owned,
}

impl Executable for Graph {}

/// One kernel launch in the graph.
struct Node {
    handle: Handle,
    segment: usize,
    step: usize,
    module: Arc<Module>,
    grid: Grid,
    arguments: Vec<u8>,
    ports: Vec<PortArgument>,
    /// Whether `arguments` has changed since the instance was last updated. It stays set if an update fails.
    is_stale: bool,
}

/// An argument that points into one of the caller's inputs or outputs, at `offset` bytes. `position` is its place in
/// the node's arguments.
struct PortArgument {
    position: usize,
    is_output: bool,
    port: usize,
    offset: isize,
}

impl Graph {
    /// Lowers the plan, loads or compiles its kernels, and records and instantiates the graph.
    pub fn new(
        context: &Arc<Context>,
        card: &Card,
        modules: &Modules,
        plan: &Arc<Plan>,
        at: &Addresses,
    ) -> Result<Self> {
        let (driver, mut card) = (context.enter()?, *card);
        let mut nodes = loop {
            let launches = launch::lower(&card, plan)?;
            let modules = modules.get(launches.iter().map(|(_, launch)| &launch.source).collect())?;
            let nodes = launches
                .iter()
                .map(|(step, launch)| Node::new(&driver, *step, launch, &modules[&launch.source], plan, at))
                .collect::<Result<Vec<_>>>()?;
            // A small MIG slice has no room for clusters of the portable size, so the plan is lowered again with the
            // size that the driver allows. That needs no more scratch than was planned.
            match nodes.iter().filter_map(|node| node.smaller_cluster(&driver)).min() {
                Some(blocks) if blocks < card.cluster_blocks => card.cluster_blocks = blocks,
                _ => break nodes,
            }
        };

        let (mut segments, mut left) = (Vec::new(), &mut nodes[..]);
        while !left.is_empty() {
            let (first, rest) = left.split_at_mut(segment_len(left, plan, &card));
            first.iter_mut().for_each(|node| node.segment = segments.len());
            segments.push(Segment::new(context, &driver, &card, first)?);
            left = rest;
        }
        Ok(Self { plan: Arc::clone(plan), segments, nodes })
    }

    /// Updates the nodes that use the caller's memory with this call's addresses.
    pub fn bind(&mut self, driver: &Driver, call: &Call) -> Result<()> {
        for node in &mut self.nodes {
            for argument in &node.ports {
                let base = if argument.is_output { call.outputs } else { call.inputs }[argument.port];
                node.is_stale |= set_address(&mut node.arguments, argument.position, base, argument.offset);
            }
            if node.is_stale {
                let instance = self.segments[node.segment].instance.raw();
                // SAFETY: the node belongs to this instance's template, and the update keeps its function.
                node.with_parameters(|kernel| unsafe { driver.update_kernel_node(instance, node.handle, kernel) })?;
                node.is_stale = false;
            }
        }
        Ok(())
    }

    /// Launches the graph on `stream`. It waits between segments, but not after the last.
    ///
    /// # Safety
    /// `stream` must be a live stream of the graph's context. The memory that the graph was made with and bound to must
    /// stay valid until the stream has finished.
    pub unsafe fn start(&self, driver: &Driver, stream: Handle) -> Result<()> {
        for (index, segment) in self.segments.iter().enumerate() {
            if index > 0 {
                // SAFETY: the caller guarantees that the stream is live.
                unsafe { driver.synchronize_stream(stream) }?;
                interrupt::check()?;
            }
            // SAFETY: the caller keeps the graph's memory valid until the stream has finished.
            unsafe { driver.launch_graph(segment.instance.raw(), stream) }?;
        }
        Ok(())
    }

    /// Launches the kernels one by one between timed events, waits, and writes each step's time to `timings`. The steps
    /// do not overlap as they do in the graph, so their times add up to more than a call takes.
    ///
    /// # Safety
    /// The memory that the graph was made with and bound to must stay valid until the stream has finished.
    pub unsafe fn measure(&self, driver: &Driver, stream: Handle, timings: &mut [Duration]) -> Result<()> {
        timings.fill(Duration::ZERO);
        let Some(Segment { instance, .. }) = self.segments.first() else { return Ok(()) };
        let events = (0..=self.nodes.len()).map(|_| Owned::event(&instance.context, true));
        let events = events.collect::<Result<Vec<_>>>()?;
        // SAFETY: this function's caller keeps the memory valid, and the stream is synchronised before the events'
        // times are read.
        unsafe {
            driver.record_event(events[0].raw(), stream)?;
            for (node, end) in self.nodes.iter().zip(&events[1..]) {
                node.with_parameters(|&KernelNode { function, grid, block, shared_bytes, parameters, .. }| {
                    let cluster = node.cluster();
                    let (attributes, attribute_count) = (cluster.as_ref(), cluster.is_some().into());
                    let config = LaunchConfig { grid, block, shared_bytes, stream, attributes, attribute_count };
                    driver.launch(&config, function, parameters, Handle::NULL)
                })?;
                driver.record_event(end.raw(), stream)?;
            }
            driver.synchronize_stream(stream)?;
            for (node, pair) in self.nodes.iter().zip(events.windows(2)) {
                let mut milliseconds = 0.0;
                driver.elapsed_time(&mut milliseconds, pair[0].raw(), pair[1].raw())?;
                if let Some(timing) = timings.get_mut(node.step) {
                    *timing += Duration::try_from_secs_f32(milliseconds / 1000.0).unwrap_or_default();
                }
            }
        }
        Ok(())
    }
}

/// How many of `nodes`, counted from the first, fit in one segment. It is at least one.
fn segment_len(nodes: &[Node], plan: &Plan, card: &Card) -> usize {
    let mut work = 0u64;
    let is_past_the_end = |node: &Node| {
        let kernel = &plan.steps[node.step].kernel;
        let elements = kernel.output().layout.elements() as u64;
        work = work.saturating_add(kernel.flops() + 2 * elements * ELEMENT_FLOPS + LAUNCH_FLOPS);
        work > SEGMENT_FLOPS * card.multiprocessors as u64
    };
    nodes.iter().position(is_past_the_end).unwrap_or(nodes.len()).max(1)
}

impl Segment {
    /// Records the nodes as a chain, and gives each its handle. Where the card and the driver allow it, the edges are
    /// programmatic, so that each kernel starts while the previous one finishes.
    fn new(context: &Arc<Context>, driver: &Driver, card: &Card, nodes: &mut [Node]) -> Result<Self> {
        let overlaps = card.overlaps_kernels() && driver.has_programmatic_edges();
        // SAFETY: the graph and the instance are each paired with their own destructor, and nodes are added to a live
        // graph. Programmatic edges keep the results right, because every kernel calls `await_earlier_steps`.
        unsafe {
            let template = Owned::new(context, |d, graph| d.create_graph(graph, 0), Driver::destroy_graph)?;
            let mut previous = None;
            for node in nodes {
                let (mut handle, graph) = (Handle::NULL, template.raw());
                let after = if overlaps { &[] } else { previous.as_slice() };
                let first = after.first().map_or(std::ptr::null(), std::ptr::from_ref);
                node.with_parameters(|kernel| driver.add_kernel_node(&mut handle, graph, first, after.len(), kernel))?;
                if let Some(cluster) = node.cluster() {
                    driver.set_node_attribute(handle, cluster.name, &cluster.value)?;
                }
                if let Some(previous) = previous.filter(|_| overlaps) {
                    driver.add_edges(graph, &previous, &handle, &Edge::PROGRAMMATIC, 1)?;
                }
                (node.handle, previous) = (handle, Some(handle));
            }
            let instantiate = |d: &Driver, instance: &mut Handle| d.instantiate_graph(instance, template.raw(), 0);
            let instance = Owned::new(context, instantiate, Driver::destroy_instance)?;
            Ok(Self { instance, _template: template })
        }
    }
}

impl Node {
    /// Fills in the launch's fixed addresses and tensor maps, and notes the arguments that must wait for a call.
    fn new(
        driver: &Driver,
        step: usize,
        launch: &launch::Launch,
        module: &Arc<Module>,
        plan: &Plan,
        at: &Addresses,
    ) -> Result<Self> {
        let (mut arguments, mut ports) = (launch.arguments.clone(), Vec::new());
        for &(position, pointer) in &launch.pointers {
            let (base, offset) = match pointer {
                Pointer::FaultWord => (at.fault_word, 0),
                Pointer::Buffer { id, offset } => match plan.buffer(id).place {
                    Place::Arena { offset: start, .. } => (at.arena + start, offset),
                    Place::Weight(index) => (at.weights[index], offset),
                    ref place @ (Place::Input(port) | Place::Output(port)) => {
                        ports.push(PortArgument {
                            position,
                            is_output: matches!(place, Place::Output(_)),
                            port,
                            offset,
                        });
                        continue;
                    }
                },
            };
            match launch.tensor_maps.iter().find(|(place, _)| *place == position) {
                Some((_, map)) => {
                    let encoded = map.encode(driver, base.wrapping_add_signed(offset))?.0;
                    arguments[position..][..encoded.len()].copy_from_slice(&encoded);
                }
                None => drop(set_address(&mut arguments, position, base, offset)),
            }
        }
        Ok(Self {
            handle: Handle::NULL,
            segment: 0,
            step,
            module: Arc::clone(module),
            grid: launch.grid,
            arguments,
            ports,
            is_stale: false,
        })
    }

    fn cluster(&self) -> Option<LaunchAttribute> {
        self.grid.is_clustered.then(|| LaunchAttribute::cluster(self.grid.parts as u32))
    }

    /// The largest cluster that the driver allows for this launch, if the launch has a larger one. If the driver does
    /// not answer, the launch is left as it is, and any problem shows when it is added to the graph.
    fn smaller_cluster(&self, driver: &Driver) -> Option<usize> {
        let (cluster, mut blocks) = (self.cluster()?, 0);
        let asked = self.with_parameters(|&KernelNode { function, grid, block, shared_bytes, .. }| {
            let (stream, attributes) = (Handle::NULL, Some(&cluster));
            let config = LaunchConfig { grid, block, shared_bytes, stream, attributes, attribute_count: 1 };
            // SAFETY: the function is loaded in the current context, and the call only writes the result.
            unsafe { driver.largest_cluster(&mut blocks, function, &config) }
        });
        asked.ok().map(|()| blocks.max(1) as usize).filter(|&blocks| blocks < self.grid.parts)
    }

    /// Calls `use_it` with the launch as the driver's structure. That points into `self`, and the driver copies what it
    /// needs before it returns.
    fn with_parameters<T>(&self, use_it: impl FnOnce(&KernelNode) -> T) -> T {
        let parameters = [self.arguments.as_ptr().cast::<c_void>()];
        use_it(&KernelNode {
            function: self.module.function,
            grid: [self.grid.blocks as u32, self.grid.parts as u32, 1],
            block: [self.grid.threads as u32, 1, 1],
            shared_bytes: self.grid.shared_bytes as u32,
            parameters: parameters.as_ptr(),
            unused: [Handle::NULL; 3],
        })
    }
}

/// Writes `base + offset` into the arguments at `position`, and tells whether that changed them.
fn set_address(arguments: &mut [u8], position: usize, base: usize, offset: isize) -> bool {
    let address = (base.wrapping_add_signed(offset) as u64).to_le_bytes();
    let place = &mut arguments[position..][..address.len()];
    let changes = *place != address;
    place.copy_from_slice(&address);
    changes
}
