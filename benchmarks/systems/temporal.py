"""Temporal: a workflow of one activity, whose id is the order's.

Eager start and a local activity are its two ways to save round trips, and both are used.
"""

from datetime import timedelta

import uvloop
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.systems import provider
from benchmarks.systems.common import CONCURRENCY, NAMESPACE, STORE, TRIES, consume


@activity.defn
async def charge(order: dict) -> dict:
    return await provider.charge(order["order"])


@workflow.defn
class ChargeOrder:
    @workflow.run
    async def run(self, order: dict) -> dict:
        return await workflow.execute_local_activity(
            charge,
            order,
            start_to_close_timeout=timedelta(seconds=30),
            retry_policy=RetryPolicy(timedelta(seconds=0.05), maximum_attempts=TRIES),
        )


async def main() -> None:
    client = await Client.connect(STORE)

    async def perform(order: dict) -> dict:
        id = f"{NAMESPACE}/{order['order']}"
        try:
            return await client.execute_workflow(
                ChargeOrder.run,
                order,
                id=id,
                task_queue=NAMESPACE,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                request_eager_start=True,
            )
        except WorkflowAlreadyStartedError:
            return await client.get_workflow_handle(id).result()

    async with Worker(
        client,
        task_queue=NAMESPACE,
        workflows=[ChargeOrder],
        activities=[charge],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_workflow_tasks=2 * CONCURRENCY,
        max_concurrent_local_activities=CONCURRENCY,
    ):
        await consume(perform)


if __name__ == "__main__":
    uvloop.run(main())
