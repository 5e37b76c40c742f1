/** Runs in the worker before the package. It counts WebGPU calls, and injects the faults in `settings`. */
export function spyOnGpu(settings) {
  const channel = new BroadcastChannel("gpu-spy");
  const counts = {
    devices: 0,
    submits: 0,
    passes: 0,
    dispatches: 0,
    objects: 0,
    readBytes: 0,
    allocatedBytes: 0,
    blockingCompiles: 0,
    // The most readbacks that were pending at once, since the last message.
    mostInFlight: 0,
  };
  let device;

  channel.onmessage = ({ data }) => {
    Object.assign(settings, data);
    if (data.destroy) device.destroy();
    channel.postMessage(counts);
    counts.mostInFlight = 0;
  };

  function wrap(type, name, around) {
    const original = type.prototype[name];
    type.prototype[name] = function (...args) {
      return around(() => original.apply(this, args), args, this);
    };
  }

  function count(type, name, counter) {
    wrap(type, name, (call) => {
      counts[counter]++;
      return call();
    });
  }

  count(GPUCommandEncoder, "beginComputePass", "passes");
  count(GPUComputePassEncoder, "dispatchWorkgroups", "dispatches");
  for (const name of ["createBuffer", "createBindGroup", "createShaderModule"])
    count(GPUDevice, name, "objects");
  count(GPUDevice, "createComputePipeline", "blockingCompiles");

  wrap(GPU, "requestAdapter", (call) => (settings.noAdapter ? Promise.resolve(null) : call()));
  if (settings.poseAsHardware)
    Object.defineProperty(GPUAdapterInfo.prototype, "isFallbackAdapter", { value: false });

  // Like Firefox before 151, which does not know the limits for each stage.
  const isPerStage = (name) => /In(Vertex|Fragment)Stage$/.test(name);
  for (const name of Object.getOwnPropertyNames(GPUSupportedLimits.prototype).filter(isPerStage))
    delete GPUSupportedLimits.prototype[name];

  wrap(GPUAdapter, "requestDevice", async (call, [{ requiredLimits }]) => {
    if (Object.keys(requiredLimits).some(isPerStage))
      throw new DOMException("unknown limit", "OperationError");
    counts.devices++;
    isPrompt = false;
    device = await call();
    return device;
  });

  wrap(GPUDevice, "createShaderModule", (call, [descriptor]) => {
    if (settings.trap) throw new WebAssembly.RuntimeError("unreachable");
    if (settings.destroyOn && descriptor.label.startsWith(settings.destroyOn)) device.destroy();
    if (settings.edit) descriptor.code = descriptor.code.replace(...settings.edit);
    return call();
  });

  // Simulates a device with memory for `roomForLayers` layers. Each layer's KV cache is two buffers.
  let layers = 0;
  wrap(GPUDevice, "createBuffer", (call, [{ label, size }]) => {
    counts.allocatedBytes += size;
    if (label === "a KV head's pages") layers += 0.5;
    return call();
  });
  wrap(GPUDevice, "popErrorScope", (call) => {
    const caught = call();
    const isFull = layers > settings.roomForLayers;
    layers = 0;
    return isFull ? Promise.resolve(new GPUOutOfMemoryError("full")) : caught;
  });

  wrap(GPUComputePassEncoder, "end", (call, _, pass) => {
    if (settings.invalid) pass.dispatchWorkgroups(2 ** 31);
    return call();
  });

  // The batch uniform starts with its number of rows. No batch during a load has 20.
  let isPrompt = false;
  wrap(GPUQueue, "writeBuffer", (call, [{ label }, , bytes]) => {
    if (label === "batch") isPrompt ||= bytes[0] === 20;
    return call();
  });
  wrap(GPUQueue, "submit", (call) => {
    counts.submits++;
    if (settings.destroyIn-- === 0 || (settings.destroyPrompts && isPrompt)) device.destroy();
    return call();
  });

  let inFlight = 0;
  wrap(GPUBuffer, "mapAsync", (call, [, , bytes]) => {
    counts.readBytes += bytes;
    counts.mostInFlight = Math.max(counts.mostInFlight, ++inFlight);
    return call().finally(() => inFlight--);
  });
}
