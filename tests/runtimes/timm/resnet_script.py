"""Three steps of torchvision's ResNet-34. Rank 0 prints the megabytes that the last forward pass left allocated."""

import torch
import torch.distributed as dist
import torchvision

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torchvision.models.resnet34())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    images = torch.randn(2, 3, 224, 224)
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = model(images).square().mean()
    loss.backward()
    optimizer.step()
if dist.get_rank() == 0:
    print(sum(event.self_cpu_memory_usage for event in profile.key_averages()) / 1e6)
dist.barrier()
dist.destroy_process_group()
